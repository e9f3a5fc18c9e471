/** The model that a person downloads. */

import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import { type GraphProto, ModelProtoSchema, StringStringEntryProtoSchema } from "onnx-buf";
import { MOST_CLASSES, SIDE } from "./net.js";

/** The names of the classes, by the net's output for each. */
export type Outputs = Map<number, string>;

/** The inference model with just those outputs, their names in its metadata, and the page's `crop` in front. */
export function shipped(inferenceModel: Uint8Array, outputs: Outputs, crop?: Uint8Array): Uint8Array<ArrayBuffer> {
  const model = fromBinary(ModelProtoSchema, inferenceModel);
  const graph = model.graph as GraphProto;
  keepOutputs(graph, [...outputs.keys()]);
  if (crop) prepend(fromBinary(ModelProtoSchema, crop).graph as GraphProto, graph);
  const size = crop ? "any size, on white, which it scales to their ink" : `${SIDE}×${SIDE}`;
  model.docString = `Takes RGB images from 0 to 1, of ${size}. Gives a logit for each of class_names.`;
  const value = JSON.stringify([...outputs.values()]);
  model.metadataProps.push(create(StringStringEntryProtoSchema, { key: "class_names", value }));
  return toBinary(ModelProtoSchema, model);
}

function keepOutputs(graph: GraphProto, rows: number[]): void {
  for (const tensor of graph.initializer.filter(({ name }) => name.startsWith("head_"))) {
    const [bytes, size] = [tensor.rawData, tensor.rawData.length / MOST_CLASSES];
    tensor.rawData = Uint8Array.from(rows.flatMap((row) => [...bytes.subarray(row * size, (row + 1) * size)]));
    tensor.dims[0] = BigInt(rows.length);
  }
  graph.valueInfo = [];
  const logits = graph.output[0]?.type?.value;
  const classes = logits?.case === "tensorType" ? logits.value.shape?.dim[1] : undefined;
  if (classes) classes.value = { case: "dimValue", value: BigInt(rows.length) };
}

function prepend(crop: GraphProto, graph: GraphProto): void {
  for (const node of graph.node) node.input = node.input.map((name) => (name === "input" ? "crop/small" : name));
  graph.node.unshift(...crop.node);
  graph.initializer.push(...crop.initializer);
  graph.input = crop.input;
}
