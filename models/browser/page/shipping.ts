/** The model that a person downloads. */

import { create, fromBinary, toBinary } from "@bufbuild/protobuf";
import { ModelProtoSchema, StringStringEntryProtoSchema } from "onnx-buf";
import { MOST_CLASSES, SIDE } from "./net.js";

/** The inference model with one output for each class, and their names in its metadata. */
export function shipped(inferenceModel: Uint8Array, names: string[]): Uint8Array<ArrayBuffer> {
  const model = fromBinary(ModelProtoSchema, inferenceModel);
  const count = BigInt(names.length);
  for (const tensor of model.graph?.initializer ?? []) {
    if (!tensor.name.startsWith("head_")) continue;
    tensor.rawData = tensor.rawData.subarray(0, (tensor.rawData.length / MOST_CLASSES) * names.length);
    tensor.dims[0] = count;
  }
  if (model.graph) model.graph.valueInfo = [];
  const logits = model.graph?.output[0]?.type?.value;
  const classes = logits?.case === "tensorType" ? logits.value.shape?.dim[1] : undefined;
  if (classes) classes.value = { case: "dimValue", value: count };
  model.docString = `Takes RGB images of ${SIDE}×${SIDE}, from 0 to 1, and gives a logit for each of the classes.`;
  model.metadataProps.push(create(StringStringEntryProtoSchema, { key: "class_names", value: JSON.stringify(names) }));
  return toBinary(ModelProtoSchema, model);
}
