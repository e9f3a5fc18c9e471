/** One optimizer step. */

import { DivergenceError, show } from "./errors.js";
import { type Model, namesOf, type Slot, slotOf } from "./graph.js";
import { afterScaling, firstScale, largestScale } from "./loss-scaling.js";
import { maskSeed } from "./position.js";
import { GRAD, LEARNING_RATE, NEXT, type Roles, SEED } from "./roles.js";
import { type Runtime, Session, type Tensors, toTensor, type Value, type Values } from "./session.js";
import type { Snapshot } from "./state.js";
import { NORM, SUMS, stepModel, summed, UNSCALE } from "./step-model.js";
import { isAllFinite, scalar } from "./tensors.js";

/** It holds no state of its own. */
export class Stepper {
  private constructor(
    private readonly session: Session,
    private readonly roles: Roles,
    private readonly lossGradient: Slot | undefined,
    private readonly largestScale: number,
  ) {}

  static async open(runtime: Runtime, model: Model, roles: Roles, maxNorm: number | null): Promise<Stepper> {
    const lossGradient = model.graph.input.map(slotOf).find(({ name }) => name === roles.loss.name + GRAD);
    const largest = largestScale(model, lossGradient);
    const fed = [...namesOf(roles.state), LEARNING_RATE, SEED, roles.loss.name + GRAD];
    const resident = roles.state.map(({ name }) => name + NEXT);
    const session = await Session.open(runtime, stepModel(model, roles, maxNorm, largest > 1), fed, resident);
    return new Stepper(session, roles, lossGradient, largest);
  }

  /** The loss and the next snapshot, whose state stays where it was computed. */
  async step(now: Snapshot, batch: Tensors, learningRate: number): Promise<[number, Snapshot]> {
    const feeds = new Map(batch)
      .set(LEARNING_RATE, scalar("float32", learningRate))
      .set(SEED, scalar("int64", maskSeed(now.position)));
    for (let scale = firstScale(now.tally, this.largestScale); ; scale /= 2) {
      const results = await this.#run(now.state, feeds, scale);
      const loss = Number((await toTensor(results.get(this.roles.loss.name) as Value)).data[0]);
      const hasNorm = Number.isFinite(results.get(NORM)?.data[0] ?? 0);
      const spoilt = summed(this.roles).find((_, at) => !Number.isFinite(results.get(SUMS)?.data[at]));
      if (Number.isFinite(loss) && hasNorm && !spoilt) {
        const state = new Map(this.roles.state.map(({ name }) => [name, results.get(name + NEXT) as Value]));
        const position = { ...now.position, steps: now.position.steps + 1 };
        return [loss, { state, position, tally: afterScaling(now.tally, scale, this.largestScale) }];
      }
      for (const value of results.values()) value.dispose();
      if (!Number.isFinite(loss)) throw divergence(`the loss is ${loss}`, batch);
      if (hasNorm || scale <= 1) {
        const what = spoilt ? show(spoilt.name) : "the gradients' norm";
        throw divergence(`the loss is ${loss.toPrecision(4)}, and ${what} would no longer be finite`, batch);
      }
    }
  }

  release(): Promise<void> {
    return this.session.release();
  }

  #run(state: Values, feeds: Tensors, scale: number): Promise<Values> {
    const seed = this.lossGradient;
    if (seed) feeds.set(seed.name, { ...scalar(seed.type, scale), dims: seed.dims?.map(() => 1) ?? [] });
    return this.session.run(feeds.set(UNSCALE, scalar("float32", 1 / scale)), state);
  }
}

export function nonFinite(batch: Tensors): string | undefined {
  return [...batch].find(([, tensor]) => !isAllFinite(tensor))?.[0];
}

function divergence(symptom: string, batch: Tensors): DivergenceError {
  const faulty = nonFinite(batch);
  const advice = faulty ? `${show(faulty)} holds NaN or infinity` : "a lower learning rate may help";
  return new DivergenceError(`${symptom}, so the step was not taken; ${advice}`);
}
