/** Adds nodes to a graph that is about to run. onnxruntime sorts them itself. */

import { create } from "@bufbuild/protobuf";
import { type NodeProto, TensorProtoSchema } from "onnx-buf";
import { type Model, makeNode, typedValue, withGraph } from "./graph.js";
import { bytesOf, convert, typeCode } from "./tensors.js";

export class Builder {
  readonly model: Model;
  #count = 0;

  /** `nodes` are those of the model to keep. */
  constructor(
    model: Model,
    private readonly prefix: string,
    nodes: NodeProto[] = model.graph.node,
  ) {
    const { input, output, initializer } = model.graph;
    this.model = withGraph(model, {
      node: [...nodes],
      input: [...input],
      output: [...output],
      initializer: [...initializer],
    });
  }

  op(opType: string, inputs: string[], ints: Record<string, number> = {}, name = this.#name()): string {
    this.model.graph.node.push(makeNode(opType, inputs, name, ints));
    return name;
  }

  cast(value: string, type: string): string {
    return this.op("Cast", [value], { to: typeCode(type) });
  }

  /** A scalar, or a vector. */
  constant(type: string, value: number | number[]): string {
    const [name, dims] = [this.#name(), Array.isArray(value) ? [BigInt(value.length)] : []];
    const rawData = bytesOf({ type, dims: [], data: convert(type, [value].flat()) });
    this.model.graph.initializer.push(create(TensorProtoSchema, { name, dims, dataType: typeCode(type), rawData }));
    return name;
  }

  input(name: string, type: string): string {
    this.model.graph.input.push(typedValue(name, typeCode(type)));
    return name;
  }

  output(name: string, type: string): void {
    this.model.graph.output.push(typedValue(name, typeCode(type)));
  }

  /** Scalars, or tensors of one item, as a vector. */
  stack(items: string[], name?: string): string {
    const shape = this.constant("int64", [1]);
    return this.op(
      "Concat",
      items.map((item) => this.op("Reshape", [item, shape])),
      { axis: 0 },
      name,
    );
  }

  #name(): string {
    return `onnx_poolgrad/${this.prefix}/${this.#count++}`;
  }
}
