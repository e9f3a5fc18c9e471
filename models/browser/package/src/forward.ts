/** The net that a step graph carries in its metadata: in inference mode, and without its weights. */

import { base64Decode } from "@bufbuild/protobuf/wire";
import type { NodeProto, ValueInfoProto } from "onnx-buf";
import { ModelError, show } from "./errors.js";
import {
  allNodes,
  changed,
  dataInputs,
  extract,
  type Model,
  namesOf,
  renamed,
  textAttribute,
  withGraph,
} from "./graph.js";
import { DOMAIN, jsonMetadata, metadata, parseModel } from "./model-file.js";
import { averageOf } from "./roles.js";
import { withSignature } from "./signature.js";
import { decodeTensor, encodeTensor, typeName } from "./tensors.js";
import type { Backend } from "./types.js";

export interface Forward {
  /** Gives the net's outputs and then, if one was added, the loss. Its weights are inputs with defaults. */
  model: Model;
  inputs: string[];
  /** From each output's own name to its name in `model`. */
  outputs: Map<string, string>;
  loss: string;
  isPortable: boolean;
  backend: Backend;
}

interface Fields {
  model: string;
  /** The same net in operators that the engine runs rightly, where `model` has others. */
  portable?: string;
  inputs: string[];
  outputs: string[];
}

const ORIGINAL = "original";

export const hasForward = (step: Model) => metadata(step, "forward") !== undefined;

/** The recorded net, which shares the step graph's stored tensors. */
export function forwardOf(step: Model, backend: Backend = "wasm", key = "forward"): Forward {
  const record = jsonMetadata(step, key, (fields: Fields) => ({
    model: parseModel(base64Decode(fields.portable ?? fields.model)),
    isPortable: fields.portable !== undefined,
    inputs: [...fields.inputs],
    outputs: [...fields.outputs],
  }));
  if (!record) {
    throw new ModelError("the graph does not record its forward model; those from `onnx-poolgrad export` do");
  }
  const { graph } = record.model;
  const stored = new Map(step.graph.initializer.map((tensor) => [tensor.name, tensor]));
  // A language model's own inputs are all data, though the step graph lacks some and has defaults for others.
  const own = key === ORIGINAL ? record.inputs : [];
  for (const name of own) stored.delete(name);
  const known = new Set([...namesOf(step.graph.input), ...stored.keys(), ...own]);
  const lost = namesOf(graph.input).find((name) => !known.has(name));
  if (lost) throw new ModelError(`the step graph has lost its input ${show(lost)}, which its forward model needs`);
  const weights = graph.input.flatMap(({ name }) => stored.get(name) ?? []);
  const results = namesOf(graph.output);
  return {
    model: withGraph(record.model, { initializer: [...graph.initializer, ...weights] }),
    isPortable: record.isPortable,
    backend,
    inputs: record.inputs,
    outputs: new Map(record.outputs.map((name, index) => [name, results[index] ?? name])),
    loss: results.at(results.length > record.outputs.length ? -1 : 0) ?? "",
  };
}

export function withResults(forward: Forward): Forward {
  if (forward.outputs.size) return forward;
  throw new ModelError("the net gives only its loss; export it with --prediction to name its result");
}

/** A part of the recorded net, once it is known to mean here what it means in Python. */
export function forwardPart(forward: Forward, outputs: string[], given: ValueInfoProto[] = []): Model {
  const part = extract(forward.model, [...new Set(outputs)], given);
  if (forward.backend === "webgpu" && !forward.isPortable) {
    throw new ModelError('the recorded net has no form for WebGPU, so it can predict only on the backend "wasm"');
  }
  const node = allNodes(part.graph.node).find((each) => each.domain === DOMAIN || isPaddedByRule(each));
  if (node && !forward.isPortable) {
    throw new ModelError(
      `the recorded net has a ${show(node.opType)} that only Python can spell out; ` +
        "pass the file through `onnx-poolgrad rewrite` once",
    );
  }
  return part;
}

/** The net with the step graph's stored weights, for any ONNX runtime. */
export function inferenceModel(step: Model): Model {
  const forward = withResults(forwardOf(withAverages(step), "wasm", metadata(step, ORIGINAL) ? ORIGINAL : "forward"));
  const part = forwardPart(forward, [...forward.outputs.values()]);
  // Export gave another name to an output that had one of the step graph's own, such as "loss".
  const moved = [...forward.outputs].filter(([name, inner]) => name !== inner);
  const names = new Map(moved.map(([name]) => [name, `${name}/inner`]));
  for (const [name, inner] of moved) names.set(inner, name);
  const metadataProps = step.metadataProps.filter(({ key }) => !key.startsWith(DOMAIN));
  const input = dataInputs(forward.model.graph).filter(({ name }) => forward.inputs.includes(name));
  const graph = withSignature(changed(renamed(part.graph, names), { input }), step);
  return changed(part, { graph, metadataProps, docString: step.docString });
}

function withAverages(step: Model): Model {
  const stored = new Map(step.graph.initializer.map((tensor) => [tensor.name, tensor]));
  const initializer = step.graph.initializer.map((own) => {
    const average = stored.get(averageOf(own.name));
    return average ? encodeTensor(own, { ...decodeTensor(average), type: typeName(own.dataType) }) : own;
  });
  return withGraph(step, { initializer });
}

/** onnxruntime's pools part from ONNX's for some values of auto_pad, so Python writes the pads out. */
function isPaddedByRule(node: NodeProto): boolean {
  return node.opType.endsWith("Pool") && (textAttribute(node, "auto_pad") ?? "NOTSET") !== "NOTSET";
}
