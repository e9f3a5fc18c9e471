/** Tensors in the memory of our WebAssembly module. */

import type { TensorProto_DataType as Type } from "onnx-buf";
import { loadKernels } from "#platform";
import type { Module } from "#wasm";
import { arrayOf, HELD_TYPES, type Numbers, sizeOf, typeCode } from "../tensors.js";
import type { Bytes } from "../types.js";

/** Several tensors may be views of one block, which is freed when the last is dropped. */
interface Block {
  address: number;
  users: number;
}

export interface Held {
  type: Type;
  dims: readonly number[];
  block: Block;
}

/** That our kernels take. */
export const MOST_AXES = 8;

const ARRAYS = new Map(HELD_TYPES.map((name) => [typeCode(name), arrayOf(name)]));

export const canHold = (type: Type) => ARRAYS.has(type);
export const itemBytes = (type: Type) => ARRAYS.get(type)?.BYTES_PER_ELEMENT ?? 1;
export const reshaped = ({ type, block }: Held, dims: readonly number[]): Held => ({ type, dims, block });
export const byteSize = ({ type, dims }: Omit<Held, "block">) => sizeOf(dims) * itemBytes(type);

let loading: Promise<Module> | undefined;

const forgotten = new FinalizationRegistry<() => void>((free) => free());

/** One session's share of the module. */
export class Memory {
  readonly #blocks = new Set<Block>();
  readonly #nodes: number[] = [];
  #words = new Float64Array();
  readonly release: () => void;

  static async load(threads: number): Promise<Memory> {
    loading ??= loadKernels().catch((fault) => {
      loading = undefined;
      throw fault;
    });
    const module = await loading;
    module._poolgrad_use_threads(threads);
    return new Memory(module);
  }

  private constructor(readonly module: Module) {
    this.release = releaser(module, this.#blocks, this.#nodes);
    forgotten.register(this, this.release);
  }

  /** The memory from its start, at least to this address. A view of shared memory stays valid when that grows. */
  words(end: number): Float64Array<ArrayBuffer> {
    if (end > this.#words.byteLength) {
      this.module.wasmMemory.grow(0); // Else a worker's growth may show only later.
      this.#words = new Float64Array(this.module.wasmMemory.buffer);
    }
    return this.#words;
  }

  lastError(): string {
    return this.module.UTF8ToString(this.module._poolgrad_error() >>> 0);
  }

  /** The module's result as an address, or else its error. */
  checked(result: number): number {
    if (!result) throw new Error(this.lastError());
    return result >>> 0;
  }

  /** Takes over what the module has allocated. */
  adopt(type: Type, dims: readonly number[], address: number): Held {
    const block = { address, users: 1 };
    this.#blocks.add(block);
    return { type, dims, block };
  }

  adoptNode(node: number): void {
    this.#nodes.push(node);
  }

  allocate(type: Type, dims: readonly number[]): Held {
    return this.adopt(type, dims, this.checked(this.module._poolgrad_allocate(byteSize({ type, dims }))));
  }

  upload(type: Type, dims: readonly number[], { buffer, byteOffset, byteLength }: ArrayBufferView): Held {
    const held = this.allocate(type, dims);
    this.bytes(held).set(new Uint8Array(buffer, byteOffset, byteLength));
    return held;
  }

  /** Not a copy. */
  items(held: Held): Numbers {
    const { address } = held.block;
    const { buffer } = this.words(address + byteSize(held));
    return new (ARRAYS.get(held.type) as ReturnType<typeof arrayOf>)(buffer, address, sizeOf(held.dims));
  }

  bytes(held: Held): Bytes {
    const { buffer, byteOffset, byteLength } = this.items(held);
    return new Uint8Array(buffer as ArrayBuffer, byteOffset, byteLength);
  }

  drop({ block }: Held): void {
    if (--block.users === 0 && this.#blocks.delete(block)) this.module._poolgrad_free(block.address);
  }
}

/** Another view of the same items, to be dropped on its own. */
export function shared({ type, dims, block }: Held, newDims = dims): Held {
  block.users += 1;
  return { type, dims: newDims, block };
}

/** Stands apart so that it keeps no Memory alive. */
function releaser(module: Module, blocks: Set<Block>, nodes: number[]): () => void {
  return () => {
    for (const { address } of blocks) module._poolgrad_free(address);
    for (const node of nodes.splice(0)) module._poolgrad_destroy_node(node);
    blocks.clear();
  };
}
