/** Calls one of our operators in the WebAssembly module. */

import { AttributeProto_AttributeType as Kind, type NodeProto, TensorProto_DataType as Type } from "onnx-buf";
import { show } from "../errors.js";
import { type Held, type Memory, shared } from "./memory.js";

type Described = Pick<NodeProto, "opType" | "name" | "attribute">;

const WORD = Float64Array.BYTES_PER_ELEMENT;

export class Kernel {
  /** Undefined unless the module has the operator with these attributes, for such inputs. */
  static create(memory: Memory, node: Described, inputs: Held[]): Kernel | undefined {
    const { module } = memory;
    const temporary: Held[] = [];
    const lend = (items: ArrayBufferView) => {
      temporary.push(memory.upload(Type.UINT8, [items.byteLength], items));
      return (temporary.at(-1) as Held).block.address;
    };
    const text = (name: string) => lend(new TextEncoder().encode(`${name}\0`));
    try {
      const types = lend(Int32Array.from(inputs, ({ type }) => type));
      const handle = module._poolgrad_create_node(text(node.opType), types, inputs.length);
      if (!handle) return undefined;
      memory.adoptNode(handle);
      const isKnown = node.attribute.every(({ name, type, f, i, s, ints }) => {
        if (name === "fallback_body") return true; // In format 1, it chose among the node's functions.
        const numbers = type === Kind.FLOAT ? Float32Array.of(f) : BigInt64Array.from(type === Kind.INT ? [i] : ints);
        const value = type === Kind.STRING ? s : numbers;
        return module._poolgrad_set_attribute(handle, text(name), type, lend(value), value.byteLength);
      });
      return isKnown ? new Kernel(memory, node, handle) : undefined;
    } finally {
      for (const held of temporary) memory.drop(held);
    }
  }

  private constructor(
    private readonly memory: Memory,
    private readonly node: Described,
    private readonly handle: number,
  ) {}

  /** The inputs have the types of the first. An input whose bit is set in `spare` may be overwritten. */
  run(inputs: Held[], spare = 0): Held[] {
    const { memory } = this;
    const length = inputs.reduce((total, { dims }) => total + 2 + dims.length, 0);
    const request = memory.checked(memory.module._poolgrad_request(length));
    const words = memory.words(request + length * WORD);
    let at = request / WORD;
    for (const { block, dims } of inputs) {
      words[at++] = block.address;
      words[at++] = dims.length;
      for (const size of dims) words[at++] = size;
    }
    const reply = memory.module._poolgrad_run(this.handle, spare) >>> 0;
    if (!reply) throw new Error(`${this.node.opType} ${show(this.node.name)}: ${memory.lastError()}`);
    at = reply / WORD;
    const next = () => memory.words((at + 1) * WORD)[at++] as number;
    const outputs: Held[] = [];
    for (let count = next(); count > 0; count--) {
      const [type, address, dims] = [next(), next(), [] as number[]];
      for (let rank = next(); rank > 0; rank--) dims.push(next());
      const lender = inputs.find(({ block }) => block.address === address);
      outputs.push(lender ? shared(lender, dims) : memory.adopt(type, dims, address));
    }
    return outputs;
  }
}
