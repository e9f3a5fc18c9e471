/** Gives an inference model the inputs that the user's file had, from what export has noted. */

import { clone, create } from "@bufbuild/protobuf";
import { type GraphProto, type ValueInfoProto, ValueInfoProtoSchema } from "onnx-buf";
import { changed, type Model } from "./graph.js";
import { jsonMetadata } from "./model-file.js";

type Dims = (number | string | null)[];

interface Signature {
  /** In the file's order, if any has a default. */
  inputs?: string[];
  /** The declared shapes of the inputs with defaults. */
  defaults?: Record<string, Dims | null>;
  /** The size that the file has in place of the opened batch axis's symbol. */
  fixed?: Record<string, number>;
}

export function withSignature(graph: GraphProto, step: Model): GraphProto {
  const { inputs = [], defaults = {}, fixed = {} } = jsonMetadata(step, "signature", (all: Signature) => all) ?? {};
  const sized = (value: ValueInfoProto) => {
    const copy = clone(ValueInfoProtoSchema, value);
    for (const dim of copy.type?.value.case === "tensorType" ? (copy.type.value.value.shape?.dim ?? []) : []) {
      const size = dim.value.case === "dimParam" ? fixed[dim.value.value] : undefined;
      if (typeof size === "number") dim.value = { case: "dimValue", value: BigInt(size) };
    }
    return copy;
  };
  const optional = graph.initializer
    .filter(({ name }) => Object.hasOwn(defaults, name))
    .map(({ name, dataType, dims }) => {
      const dim = dims.map((size, axis) => {
        const declared = defaults[name]?.[axis];
        if (declared === null) return {};
        if (typeof declared === "string") return { value: { case: "dimParam", value: declared } as const };
        return { value: { case: "dimValue", value: size } as const };
      });
      const value = { elemType: dataType, shape: { dim } };
      return create(ValueInfoProtoSchema, { name, type: { value: { case: "tensorType", value } } });
    });
  const input = [...graph.input, ...optional].sort((a, b) => inputs.indexOf(a.name) - inputs.indexOf(b.name));
  return changed(graph, {
    input: input.map(sized),
    output: graph.output.map(sized),
    valueInfo: graph.valueInfo.map(sized),
  });
}
