/** One step: feeds the batch and the state, reads the status, and takes each `_next`. */

import { DataError, DivergenceError, show, warn } from "./errors.js";
import { allNodes, extract, isRandom, type Model, namesOf } from "./graph.js";
import { maskSeed } from "./position.js";
import { type Changes, whyNoRate } from "./recipe.js";
import { NEXT, type Roles, SEED, STATUS } from "./roles.js";
import { type Runtime, Session, type Tensors, toTensor, type Value } from "./session.js";
import { type Snapshot, scalarsIn, scalarTensors } from "./state.js";
import { isAllFinite, scalar } from "./tensors.js";

const [TAKEN, OVERFLOWED, NOT_FINITE, NO_LOSS, OUT_OF_PROPORTION] = [0, 1, 2, 3, 4];

/** It holds no state of its own. */
export class Stepper {
  private constructor(
    private readonly session: Session,
    private readonly roles: Roles,
    private readonly counters: string[],
  ) {}

  static async open(runtime: Runtime, step: Model, roles: Roles): Promise<Stepper> {
    const tensors = namesOf([...roles.state, ...roles.accumulators]);
    const counters = namesOf(roles.scalars).filter((name) => namesOf(step.graph.output).includes(name + NEXT));
    const following = (names: string[]) => names.map((name) => name + NEXT);
    const part = extract(step, [roles.loss.name, STATUS, ...following([...tensors, ...counters])]);
    const drawing = allNodes(part.graph.node).find((node) => isRandom(part.graph, node));
    if (drawing) warn(`${show(drawing.opType)} draws other numbers in each run here, whatever the seed`);
    const fed = [...tensors, ...namesOf(roles.scalars), SEED];
    return new Stepper(await Session.open(runtime, part, fed, following(tensors)), roles, counters);
  }

  /** The loss, unless no label counts, and the next snapshot, whose state stays where it was computed. */
  async step(now: Snapshot, batch: Tensors, settings: Changes): Promise<[number | undefined, Snapshot]> {
    const feeds = new Map([...batch, ...scalarTensors({ ...now.scalars, ...settings }, this.roles)]);
    const results = await this.session.run(feeds.set(SEED, scalar("int64", maskSeed(now.position))), now.state);
    const result = (name: string) => results.get(name) as Value;
    const [loss, status] = [Number((await toTensor(result(this.roles.loss.name))).data[0]), result(STATUS).data[0]];
    const counters: Tensors = new Map();
    for (const name of this.counters) counters.set(name, await toTensor(result(name + NEXT)));
    const scalars = { ...now.scalars, ...scalarsIn(counters) };
    if (status === TAKEN || status === NO_LOSS) {
      const state = new Map([...now.state.keys()].map((name) => [name, result(name + NEXT)]));
      const position = { ...now.position, steps: scalars["recipe/steps"] };
      return [status === TAKEN ? loss : undefined, { state, scalars, position }];
    }
    for (const value of results.values()) value.dispose();
    if (status === OVERFLOWED) return this.step({ ...now, scalars }, batch, settings);
    if (status === NOT_FINITE) throw divergence(loss, batch);
    throw status === OUT_OF_PROPORTION ? disproportion() : whyNoRate(scalars);
  }

  release(): Promise<void> {
    return this.session.release();
  }
}

export function nonFinite(batch: Tensors): string | undefined {
  return [...batch].find(([, tensor]) => !isAllFinite(tensor))?.[0];
}

function divergence(loss: number, batch: Tensors): DivergenceError {
  const symptom = Number.isFinite(loss) ? `${loss.toPrecision(4)}, and the state would no longer be finite` : loss;
  const faulty = nonFinite(batch);
  const advice = faulty ? `${show(faulty)} holds NaN or infinity` : "a lower learning rate may help";
  return new DivergenceError(`the loss is ${symptom}, so the step was not taken; ${advice}`);
}

function disproportion(): DataError {
  return new DataError(
    "the loss has several means, which this batch fills in other proportions than the accumulated ones, " +
      "so their gradients do not add up; use a larger batch in place of accumulate",
  );
}
