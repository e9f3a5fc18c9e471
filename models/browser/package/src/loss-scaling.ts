/** Keeps float16 gradients from vanishing, by starting the backward pass from a large number. */

import { allNodes, attribute, type Model, type Slot, slotOf } from "./graph.js";
import type { Tally } from "./recipe.js";
import { typeCode } from "./tensors.js";

const [FIRST_SCALE, GROWTH_INTERVAL] = [2 ** 16, 2000];

/** `seed` is the input that holds the loss's own gradient. A graph without one cannot be scaled. */
export function largestScale({ graph }: Model, seed: Slot | undefined): number {
  const half = typeCode("float16");
  const hasHalves =
    graph.input.some((value) => slotOf(value).type === "float16") ||
    graph.initializer.some(({ dataType }) => dataType === half) ||
    allNodes(graph.node).some((node) => node.opType === "Cast" && Number(attribute(node, "to")?.i) === half);
  if (!seed || !hasHalves) return 1;
  return seed.type === "float16" ? 2 ** 15 : 2 ** 24;
}

export function firstScale(tally: Tally, largest: number): number {
  return Math.min(tally.loss_scale || FIRST_SCALE, largest);
}

export function afterScaling(tally: Tally, scale: number, largest: number): Tally {
  if (largest === 1) return tally;
  const steps = 1 + (scale === tally.loss_scale ? tally.steps_at_scale : 0);
  if (steps < GROWTH_INTERVAL) return { ...tally, loss_scale: scale, steps_at_scale: steps };
  return { ...tally, loss_scale: Math.min(2 * scale, largest), steps_at_scale: 0 };
}
