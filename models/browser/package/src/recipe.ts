/** How gradients become updates, and the counters that go with that. A checkpoint keeps both, as Python's does. */

import { ModelError, show, UsageError, warn } from "./errors.js";
import type { Model } from "./graph.js";
import { jsonMetadata, withMetadata } from "./model-file.js";
import { checkedCount, checkedNumber, checkOptions } from "./options.js";

/** A function goes from the number of updates so far to the learning rate. */
export type Schedule = "constant" | "cosine" | "linear" | ((updates: number) => number);

/** Each is by default as last saved. */
export interface RecipeOptions {
  schedule?: Schedule;
  /** The updates over which the rate rises to its full value. */
  warmup?: number;
  /** Where a cosine or linear schedule ends. By default, at the end of `fit`. */
  totalUpdates?: number;
  /** Gradients are clipped to this global norm. Infinity turns that off. */
  maxGradNorm?: number;
}

const LOST_FUNCTION = "a function";
const DECAYS = new Map<unknown, (done: number) => number>([
  ["cosine", (done) => (1 + Math.cos(Math.PI * done)) / 2],
  ["linear", (done) => 1 - done],
]);

// The names are those in the file.
const NO_TALLY = { idle_steps: 0, gathered: 0, share: 0, horizon: 0, loss_scale: 0, steps_at_scale: 0 };
const PLAIN = {
  accumulate: 1,
  max_grad_norm: null as number | null,
  schedule: "constant" as Schedule | typeof LOST_FUNCTION,
  warmup: 0,
  total_updates: 0,
};

export type Tally = typeof NO_TALLY;
export type Recipe = typeof PLAIN;

export function readRecipe(model: Model, options: RecipeOptions): [Recipe, Tally] {
  const [saved, tally] = jsonMetadata(model, "recipe", ({ tally = NO_TALLY, ...rest }: Recipe & { tally: Tally }) => {
    checkOptions(rest, Object.keys(PLAIN));
    checkOptions(tally, Object.keys(NO_TALLY));
    for (const [name, count] of Object.entries(tally)) checkedNumber(name, count);
    return [
      { ...PLAIN, ...rest },
      { ...NO_TALLY, ...tally },
    ] as const;
  }) ?? [PLAIN, NO_TALLY];
  if (saved.accumulate !== 1 || tally.gathered) {
    throw new ModelError(
      "the run accumulates gradients over several steps, which only Python does; " +
        "take a step there with accumulate=1, and save it again",
    );
  }
  const { schedule = saved.schedule, maxGradNorm = saved.max_grad_norm ?? Number.POSITIVE_INFINITY } = options;
  if (typeof schedule !== "function" && !["constant", LOST_FUNCTION, ...DECAYS.keys()].includes(schedule)) {
    throw new UsageError(`the schedule is ${show(schedule)}, expected "constant", "cosine", "linear" or a function`);
  }
  if (typeof maxGradNorm !== "number" || !(maxGradNorm > 0)) {
    throw new UsageError(`maxGradNorm is ${show(maxGradNorm)}, expected a number above 0`);
  }
  const recipe = {
    ...saved,
    schedule,
    max_grad_norm: Number.isFinite(maxGradNorm) ? maxGradNorm : null,
    warmup: checkedCount("warmup", options.warmup ?? saved.warmup, 0),
    total_updates: checkedCount("totalUpdates", options.totalUpdates ?? saved.total_updates, 0),
  };
  return [recipe, tally];
}

export function withRecipe(model: Model, recipe: Recipe, tally: Tally): Model {
  const schedule = typeof recipe.schedule === "function" ? LOST_FUNCTION : recipe.schedule;
  const fields = { ...recipe, schedule, tally };
  const isPlain = JSON.stringify(fields) === JSON.stringify({ ...PLAIN, tally: NO_TALLY });
  return withMetadata(model, "recipe", isPlain ? undefined : fields);
}

/** Stretches a schedule to end after so many steps in all, unless an earlier plan reaches further. */
export function planned(recipe: Recipe, tally: Tally, steps: number): Tally {
  if (!DECAYS.has(recipe.schedule)) return tally;
  return { ...tally, horizon: Math.max(tally.horizon, steps - tally.idle_steps, 1) };
}

/** The learning rate after so many steps. */
export function scheduledRate({ schedule, warmup, total_updates }: Recipe, tally: Tally, base: number, steps: number) {
  const updates = Math.max(0, steps - tally.idle_steps);
  const warmth = Math.min(1, (updates + 1) / Math.max(warmup, 1));
  if (typeof schedule === "function") {
    return warmth * checkedNumber(`the schedule's rate for ${updates}`, schedule(updates));
  }
  if (schedule === LOST_FUNCTION) {
    throw new UsageError("this was trained with a function as its schedule, which no file can hold; pass a schedule");
  }
  const [decay, total] = [DECAYS.get(schedule), total_updates || tally.horizon];
  if (!decay) return warmth * base;
  if (!total)
    throw new UsageError(`a ${schedule} schedule must know when training ends; give totalUpdates, or use fit`);
  if (updates < total) return warmth * base * decay(Math.max(updates - warmup, 0) / Math.max(total - warmup, 1));
  if (updates === total) warn(`the ${schedule} schedule has ended after ${total} updates, so the learning rate is 0`);
  return 0;
}
