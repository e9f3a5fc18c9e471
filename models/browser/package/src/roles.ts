/** What each input and output of a step graph is for. */

import { listed, ModelError, show } from "./errors.js";
import { allNodes, dataInputs, type Model, namesOf, type Slot, slotOf } from "./graph.js";
import { metadata } from "./model-file.js";
import type { Backend } from "./types.js";

export const GRAD = "_grad";
export const NEXT = "_next";
export const LEARNING_RATE = "learning_rate";
export const SEED = "random_seed";
/** A stored input with such a name, unless it is state, is data that a batch may leave out. */
export const OPTIONAL = "_lengths";

export interface Roles {
  loss: Slot;
  /** What a batch holds. */
  data: Slot[];
  /** What it may hold too. */
  optional: Slot[];
  /** The weights, statistics and moments that a step changes. */
  state: Slot[];
  trained: string[];
}

export function findRoles({ graph }: Model): Roles {
  const outputs = new Set(namesOf(graph.output));
  const fed = new Set(dataInputs(graph));
  const stored = graph.input.filter((value) => !fed.has(value)).map(slotOf);
  const trained = namesOf(stored).filter((name) => outputs.has(name + GRAD));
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
  const data = [...fed].map(slotOf).filter(({ name }) => name !== SEED && name !== loss.name + GRAD);
  const state = stored.filter(({ name }) => outputs.has(name + NEXT));
  const optional = stored.filter(({ name }) => name.endsWith(OPTIONAL) && !outputs.has(name + NEXT));
  return { loss, data, optional, state, trained: trained.filter((name) => outputs.has(name + NEXT)) };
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
