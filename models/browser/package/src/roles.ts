/** What each input and output of a step graph is for. */

import { listed, ModelError, show } from "./errors.js";
import { allNodes, dataInputs, type Model, namesOf, type Slot, slotOf } from "./graph.js";
import { metadata } from "./model-file.js";
import type { Backend } from "./types.js";

export const GRAD = "_grad";
export const NEXT = "_next";
export const LEARNING_RATE = "learning_rate";
export const SEED = "random_seed";
export const STATUS = "recipe/status";
/** A stored input with such a name, unless it is state, is data that a batch may leave out. */
export const isOptional = (name: string) =>
  name.endsWith("_lengths") || ["attention_mask", "position_ids"].includes(name);

export interface Roles {
  loss: Slot;
  /** What a batch holds. */
  data: Slot[];
  /** What it may hold too. */
  optional: Slot[];
  /** The weights, statistics and moments that a step changes. */
  state: Slot[];
  /** The sums of the gradients since the last update, each with its weight's shape. */
  accumulators: Slot[];
  /** The recipe's settings and counters. */
  scalars: Slot[];
  trained: string[];
  frozen: string[];
}

export const averageOf = (weight: string) => `optimizer/${weight}/average`;
/** Balanced classes are weighted by such a tensor, which no step changes. */
export const isClassCount = (name: string) => name.startsWith("class_counts/");
const accumulatorOf = (weight: string) => `optimizer/${weight}/accumulated`;
const isScalar = ({ name }: Slot) => name === LEARNING_RATE || name.startsWith("recipe/");

/** Graphs of format 1 have none. */
export const hasRecipe = (step: Model) => step.graph.input.some(({ name }) => name === "recipe/steps");

export function findRoles({ graph }: Model): Roles {
  const outputs = new Set(namesOf(graph.output));
  const fed = new Set(dataInputs(graph));
  const stored = graph.input.filter((value) => !fed.has(value)).map(slotOf);
  const trained = stored.filter(({ name }) => outputs.has(name + GRAD));
  const [loss] = graph.output.map(slotOf);
  if (!loss || !trained.length) {
    throw new ModelError(
      "the graph gives no stored weight's gradient, so there is nothing to train; " +
        "`onnx-poolgrad export --optimizer adamw` makes a step graph from a forward model",
    );
  }
  if (loss.dims?.some((size) => size !== 1)) {
    throw new ModelError(`the graph's first output, ${show(loss.name)}, is no single loss; export it with --loss`);
  }
  if (!namesOf(stored).includes(LEARNING_RATE)) {
    throw new ModelError("the step graph has no optimizer, and only Python can add one; export it with --optimizer");
  }
  const isOwn = (slot: Slot) => !isScalar(slot) && slot.name !== SEED && slot.name !== loss.name + GRAD;
  const isCarried = ({ name }: Slot) => outputs.has(name + NEXT) || isClassCount(name);
  const [carried, kept] = [stored.filter(isOwn).filter(isCarried), stored.filter((x) => isOwn(x) && !isCarried(x))];
  const shapes = new Map(trained.map(({ name, dims }) => [accumulatorOf(name), dims]));
  return {
    loss,
    data: [...fed].map(slotOf).filter(isOwn),
    optional: kept.filter(({ name }) => isOptional(name)),
    state: carried.filter(({ name }) => !shapes.has(name)),
    accumulators: carried.filter(({ name }) => shapes.has(name)).map((x) => ({ ...x, dims: shapes.get(x.name) })),
    scalars: stored.filter(isScalar),
    trained: namesOf(trained.filter(isCarried)),
    frozen: namesOf(kept).filter((name) => !isOptional(name)),
  };
}

/** WebGPU gives wrong numbers for some of the nodes that are written for other engines, and says nothing. */
export function checkEngine(model: Model, backend: Backend): void {
  const isOurs = metadata(model, "format") !== undefined;
  if (backend === "webgpu" && isOurs && metadata(model, "engine") !== "webgpu") {
    throw new ModelError(
      "the graph was not written for WebGPU; pass it through `onnx-poolgrad rewrite --engine webgpu`",
    );
  }
  const python = allNodes(model.graph.node).filter((node) => node.domain === "ai.onnx.contrib");
  if (python.length) {
    const kinds = listed(new Set(python.map((node) => node.opType)));
    throw new ModelError(`the graph calls ${kinds} in onnxruntime-extensions; write it with --target standard`);
  }
}
