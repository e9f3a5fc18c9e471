/** The settings and counters of the recipe that the step graph computes. */

import { show, UsageError, warn } from "./errors.js";
import { checkedCount, checkedNumber } from "./options.js";

/** A function goes from the number of updates so far to the learning rate. */
export type Schedule = "constant" | "cosine" | "linear" | ((updates: number) => number);

/** Each is by default as last saved. */
export interface RecipeOptions {
  learningRate?: number;
  /** Governs shuffling and Dropout. */
  seed?: number;
  /** The steps whose gradients make one update. */
  accumulate?: number;
  schedule?: Schedule;
  /** The updates over which the rate rises to its full value. */
  warmup?: number;
  /** Where a cosine or linear schedule ends. By default, at the end of `fit`. */
  totalUpdates?: number;
  /** Gradients are clipped to this global norm. Infinity turns that off. */
  maxGradNorm?: number;
}

export const RECIPE_OPTIONS = [
  "learningRate",
  "seed",
  "accumulate",
  "schedule",
  "warmup",
  "totalUpdates",
  "maxGradNorm",
];

/** By the names of the graph's inputs. A graph may have others, which are only handed on. */
export type Scalars = Changes & Record<"learning_rate" | `recipe/${Setting | Counter}`, number>;
type Setting = "accumulate" | "max_grad_norm" | "schedule" | "warmup" | "total_updates" | "horizon";
type Counter = "steps" | "updates" | "accumulated_steps" | "accumulated_share";

export type Changes = Record<string, number | number[]>;

/** By their numbers in the graph. */
export const SCHEDULES = ["constant", "linear", "cosine", "a function"];
const LARGEST_COUNT = 2 ** 31 - 1;

const scheduleOf = (scalars: Scalars) => SCHEDULES[scalars["recipe/schedule"]];
const decays = (scalars: Scalars) => scheduleOf(scalars) === "linear" || scheduleOf(scalars) === "cosine";

export function checkedScalars(scalars: Changes): Changes {
  for (const [name, value] of Object.entries(scalars)) for (const item of [value].flat()) checkedNumber(name, item);
  checkedCount("accumulate", scalars["recipe/accumulate"] ?? 1, 1);
  checkedCount("the schedule", scalars["recipe/schedule"] ?? 0, 0, SCHEDULES.length - 1);
  return scalars;
}

/** Zeros tell the graph that it does not know how a loss's several means stood in the accumulated steps. */
export function withoutRatios(scalars: Scalars): Scalars {
  const ratios = scalars["recipe/accumulated_ratios"];
  return Array.isArray(ratios) ? { ...scalars, "recipe/accumulated_ratios": ratios.map(() => 0) } : scalars;
}

/** The settings that the options give, which win over a file's. */
export function givenSettings(options: RecipeOptions): Changes {
  const { learningRate, accumulate, schedule, warmup, totalUpdates, maxGradNorm: norm } = options;
  const count = (name: string, value: unknown, least: number) => checkedCount(name, value, least, LARGEST_COUNT);
  const settings: Changes = {};
  if (learningRate !== undefined) settings.learning_rate = checkedNumber("the learning rate", learningRate);
  if (accumulate !== undefined) settings["recipe/accumulate"] = count("accumulate", accumulate, 1);
  if (warmup !== undefined) settings["recipe/warmup"] = count("warmup", warmup, 0);
  if (totalUpdates !== undefined) settings["recipe/total_updates"] = count("totalUpdates", totalUpdates, 0);
  if (schedule !== undefined) {
    const number = SCHEDULES.indexOf(typeof schedule === "function" ? "a function" : schedule);
    if (number < 0) {
      throw new UsageError(`the schedule is ${show(schedule)}, expected "constant", "cosine", "linear" or a function`);
    }
    settings["recipe/schedule"] = number;
  }
  if (norm !== undefined) {
    if (typeof norm !== "number" || !(Math.fround(norm) > 0)) {
      throw new UsageError(`maxGradNorm is ${show(norm)}, expected a number above 0`);
    }
    settings["recipe/max_grad_norm"] = Number.isFinite(Math.fround(norm)) ? norm : 0;
  }
  return settings;
}

/** The settings that differ for one step: by a rate that is `given` for it, or by a schedule that is a function. */
export function stepSettings(scalars: Scalars, schedule: Schedule | undefined, given: number | undefined): Changes {
  if (given !== undefined) return givenSettings({ learningRate: given, schedule: "constant", warmup: 0 });
  if (scalars["recipe/accumulated_steps"] + 1 < scalars["recipe/accumulate"]) return {};
  const updates = scalars["recipe/updates"];
  if (typeof schedule === "function") {
    const learningRate = checkedNumber(`the schedule's rate for ${updates}`, schedule(updates));
    return givenSettings({ learningRate, schedule: "constant" });
  }
  if (decays(scalars) && updates && updates === (scalars["recipe/total_updates"] || scalars["recipe/horizon"])) {
    warn(`the ${scheduleOf(scalars)} schedule has ended after ${updates} updates, so the learning rate is 0`);
  }
  return {};
}

/** Stretches a schedule over so many more batches, unless an earlier plan reaches further. */
export function planned(scalars: Scalars, batches: number): Scalars {
  if (!decays(scalars)) return scalars;
  const more = Math.floor((scalars["recipe/accumulated_steps"] + batches) / scalars["recipe/accumulate"]);
  const horizon = Math.max(scalars["recipe/horizon"], scalars["recipe/updates"] + more, 1);
  return { ...scalars, "recipe/horizon": Math.min(horizon, LARGEST_COUNT) };
}

export function whyNoRate(scalars: Scalars): UsageError {
  return new UsageError(
    decays(scalars)
      ? `a ${scheduleOf(scalars)} schedule must know when training ends; give totalUpdates, or use fit`
      : "this was trained with a function as its schedule, which no file can hold; pass a schedule",
  );
}
