/** One step: feeds the batch and the state, reads the status, and takes each `_next`. */

import { DataError, DivergenceError, show, warn } from "./errors.js";
import { allNodes, extract, isRandom, type Model, namesOf } from "./graph.js";
import { maskSeed } from "./position.js";
import { type Changes, whyNoRate } from "./recipe.js";
import { isClassCount, NEXT, type Roles, SEED, STATUS } from "./roles.js";
import { type Runtime, type Tensors, toTensor, type Value } from "./session.js";
import { type Snapshot, scalarsIn, scalarTensors } from "./state.js";
import { isAllFinite, scalar } from "./tensors.js";

const [TAKEN, OVERFLOWED, NOT_FINITE, NO_LOSS, OUT_OF_PROPORTION] = [0, 1, 2, 3, 4];

/** The loss, unless no label counts, and the next snapshot, whose state stays where it was computed. */
export type Stepper = (now: Snapshot, batch: Tensors, settings: Changes) => Promise<[number | undefined, Snapshot]>;

export async function openStepper(runtime: Runtime, model: Model, roles: Roles): Promise<Stepper> {
  const tensors = namesOf([...roles.state, ...roles.accumulators]);
  const counters = namesOf(roles.scalars).filter((name) => namesOf(model.graph.output).includes(name + NEXT));
  const following = (names: string[]) => names.filter((name) => !isClassCount(name)).map((name) => name + NEXT);
  const part = extract(model, [roles.loss.name, STATUS, ...following([...tensors, ...counters])]);
  const drawing = allNodes(part.graph.node).find((node) => isRandom(part.graph, node));
  if (drawing) warn(`${show(drawing.opType)} draws other numbers in each run here, whatever the seed`);
  const fed = [...tensors, ...namesOf(roles.scalars), SEED];
  const session = await runtime.session("step", () => part, fed, following(tensors));

  return async function step(now, batch, settings) {
    const feeds = new Map([...batch, ...scalarTensors({ ...now.scalars, ...settings }, roles)]);
    const results = await session.run(feeds.set(SEED, scalar("int64", maskSeed(now.position))), now.state);
    const result = (name: string) => results.get(name) as Value;
    const [loss, status] = [Number((await toTensor(result(roles.loss.name))).data[0]), result(STATUS).data[0]];
    const counted: Tensors = new Map();
    for (const name of counters) counted.set(name, await toTensor(result(name + NEXT)));
    const scalars = { ...now.scalars, ...scalarsIn(counted) };
    if (status === TAKEN || status === NO_LOSS) {
      const state = new Map([...now.state].map(([name, old]) => [name, results.get(name + NEXT) ?? old]));
      const position = { ...now.position, steps: scalars["recipe/steps"] };
      return [status === TAKEN ? loss : undefined, { state, scalars, position }];
    }
    for (const value of results.values()) value.dispose();
    if (status === OVERFLOWED) return step({ ...now, scalars }, batch, settings);
    if (status === NOT_FINITE) throw divergence(loss, batch);
    throw status === OUT_OF_PROPORTION ? disproportion() : whyNoRate(scalars);
  };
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
