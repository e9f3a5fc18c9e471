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

type Settings = Record<string, string | number | number[]>;

/**
 * Gives a node's outputs, or undefined to leave it to onnxruntime, which also has the messages for bad inputs.
 * It is asked only if the node has no other attributes than those that it lists, and leaves no input out.
 */
export type Rule = [attributes: string[], run: (call: Call, ...inputs: Held[]) => Held | Held[] | undefined];

export class Call {
  readonly #kernels = new Map<string, Kernel | undefined>();
  /** A bit for each input that nothing else will read. */
  spare = 0;

  constructor(
    readonly memory: Memory,
    readonly node: NodeProto,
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
    return this.#kernel("", inputs, () => this.node)?.run(inputs, this.spare);
  }

  /** The first output of one of our operators. Within a node, `variant` tells its settings and types apart. */
  through(opType: string, variant: string, settings: Settings, inputs: Held[], spare = 0): Held | undefined {
    const describe = () => ({ opType, name: this.node.name, attribute: Object.entries(settings).map(toAttribute) });
    const [result, ...others] = this.#kernel(variant, inputs, describe)?.run(inputs, spare) ?? [];
    for (const other of others) this.memory.drop(other);
    return result;
  }

  #kernel(variant: string, inputs: Held[], describe: () => Parameters<typeof Kernel.create>[1]) {
    if (!this.#kernels.has(variant)) this.#kernels.set(variant, Kernel.create(this.memory, describe(), inputs));
    return this.#kernels.get(variant);
  }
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
