/** Files of format 1 keep the recipe's numbers in their metadata. Such a step graph is saved in format 1 again. */

import { ModelError } from "../errors.js";
import type { Model } from "../graph.js";
import { type Annotated, jsonMetadata, withMetadata } from "../model-file.js";
import { checkedNumber, checkOptions } from "../options.js";
import { readPosition } from "../position.js";
import { type Changes, checkedScalars, SCHEDULES, type Scalars } from "../recipe.js";
import { LEARNING_RATE } from "../roles.js";

const PLAIN = { accumulate: 1, max_grad_norm: null, schedule: "constant", warmup: 0, total_updates: 0 };
const NO_TALLY = { idle_steps: 0, gathered: 0, share: 0, horizon: 0, loss_scale: 0, steps_at_scale: 0 };

/** From the metadata of a step graph or a state file. */
export function formerScalars(file: Annotated): Changes {
  const { steps } = readPosition(file);
  const read = ({ tally: counted = {}, ...given }) => {
    checkOptions(given, Object.keys(PLAIN));
    checkOptions(counted, Object.keys(NO_TALLY));
    const [recipe, tally] = [
      { ...PLAIN, ...given },
      { ...NO_TALLY, ...counted },
    ];
    const scalars = {
      "recipe/accumulate": recipe.accumulate,
      "recipe/max_grad_norm": recipe.max_grad_norm ?? 0,
      "recipe/schedule": SCHEDULES.indexOf(recipe.schedule),
      "recipe/warmup": recipe.warmup,
      "recipe/total_updates": recipe.total_updates,
      "recipe/horizon": tally.horizon,
      "recipe/steps": steps,
      "recipe/updates": Math.max(0, steps - checkedNumber("idle_steps", tally.idle_steps)),
      "recipe/accumulated_steps": tally.gathered,
      "recipe/accumulated_share": tally.share,
      ...(tally.loss_scale
        ? { "recipe/loss_scale": tally.loss_scale, "recipe/steps_at_scale": tally.steps_at_scale }
        : {}),
    };
    return checkedScalars(scalars);
  };
  const rate = jsonMetadata(file, LEARNING_RATE, (learning_rate: number) => checkedScalars({ learning_rate }));
  return { ...(jsonMetadata(file, "recipe", read) ?? read({})), ...rate };
}

export function withFormerRecipe(step: Model, scalars: Scalars): Model {
  return withMetadata(step, "recipe", {
    max_grad_norm: scalars["recipe/max_grad_norm"] || null,
    schedule: SCHEDULES[scalars["recipe/schedule"]],
    warmup: scalars["recipe/warmup"],
    total_updates: scalars["recipe/total_updates"],
    tally: {
      idle_steps: scalars["recipe/steps"] - scalars["recipe/updates"],
      horizon: scalars["recipe/horizon"],
      loss_scale: scalars["recipe/loss_scale"],
      steps_at_scale: scalars["recipe/steps_at_scale"],
    },
  });
}

export function checkNoAccumulation(scalars: Scalars): void {
  if (scalars["recipe/accumulate"] === 1 && !scalars["recipe/accumulated_steps"]) return;
  throw new ModelError(
    "the run accumulates gradients, which a step graph of format 1 cannot do here; " +
      "bring the file up to date in Python, with onnx_poolgrad.Trainer(old).save(new)",
  );
}
