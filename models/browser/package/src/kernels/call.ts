/** What a rule sees of the node that it runs in the module. */

import { create } from "@bufbuild/protobuf";
import {
  AttributeProtoSchema,
  AttributeProto_AttributeType as Kind,
  type NodeProto,
  TensorProto_DataType as Type,
} from "onnx-buf";
import { attribute } from "../graph.js";
import { Kernel } from "./kernel.js";
import type { Held, Memory } from "./memory.js";

export type Kernels = Map<string, Kernel | undefined>;
type Settings = Record<string, string | number | number[]>;

/**
 * Gives a node's outputs, or undefined to leave it to onnxruntime, which also has the messages for bad inputs.
 * It is asked only if the node has no other attributes than those that it lists, and leaves no input out.
 */
export type Rule = [attributes: string[], run: (call: Call, ...inputs: Held[]) => Held | Held[] | undefined];

export class Call {
  readonly #kernels: Kernels = new Map();
  /** A bit for each input that nothing else will read. */
  spare = 0;

  constructor(
    readonly memory: Memory,
    readonly node: NodeProto,
    private readonly common: Kernels,
  ) {}

  integer(name: string, otherwise: number): number {
    return Number(attribute(this.node, name)?.i ?? otherwise);
  }

  /** Empty unless the tensor holds integers. */
  integers(held: Held): number[] {
    const isIndex = held.type === Type.INT64 || held.type === Type.INT32;
    return isIndex ? Array.from(this.memory.items(held) as Int32Array, Number) : [];
  }

  /** The node itself, which is one of ours. */
  own(inputs: Held[]): Held[] | undefined {
    return remembered(this.#kernels, "", () => Kernel.create(this.memory, this.node, inputs))?.run(inputs, this.spare);
  }

  /** The first output of one of our operators. Within a node, `variant` tells its settings and types apart. */
  through(opType: string, variant: string, settings: Settings, inputs: Held[], spare = 0): Held | undefined {
    const kernel = remembered(this.#kernels, variant, () => {
      // The recipe has thousands of nodes that are alike. They share a kernel, and so its plan for their shapes.
      const key = JSON.stringify([opType, settings, inputs.map(({ dims }) => dims)]);
      const node = { opType, name: this.node.opType, attribute: Object.entries(settings).map(toAttribute) };
      return remembered(this.common, key, () => Kernel.create(this.memory, node, inputs));
    });
    const outputs = kernel?.run(inputs, spare);
    while (outputs && outputs.length > 1) this.memory.drop(outputs.pop() as Held);
    return outputs?.[0];
  }
}

function remembered(kernels: Kernels, key: string, make: () => Kernel | undefined): Kernel | undefined {
  if (!kernels.has(key)) kernels.set(key, make());
  return kernels.get(key);
}

function toAttribute([name, value]: [string, Settings[string]]) {
  if (typeof value === "string") {
    return create(AttributeProtoSchema, { name, type: Kind.STRING, s: new TextEncoder().encode(value) });
  }
  if (typeof value === "number") return create(AttributeProtoSchema, { name, type: Kind.INT, i: BigInt(value) });
  return create(AttributeProtoSchema, { name, type: Kind.INTS, ints: value.map(BigInt) });
}

export const isSame = (a: readonly number[], b: readonly number[]) =>
  a.length === b.length && a.every((size, axis) => size === b[axis]);

/** Whether broadcasting the others with X leaves its shape. */
export const covers = ({ dims }: Held, ...others: Held[]) =>
  others.every((other) =>
    other.dims.every((size, axis) => {
      const own = dims[dims.length - other.dims.length + axis];
      return size === own || (size === 1 && own !== undefined);
    }),
  );
