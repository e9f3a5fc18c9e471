/** The types that callers see. */

import type * as ort from "onnxruntime-web";

export type Backend = "wasm" | "webgpu";

export type Bytes = Uint8Array<ArrayBuffer>;

/** A file's bytes, or where it lies: a path under Node, a URL in a browser. */
export type Source = Uint8Array | ArrayBuffer | Blob | string | URL;

export interface OpenOptions {
  /** By default "wasm". One that is missing is an error, never a silent move to another. */
  backend?: Backend;
  /** The files of a model with external data, by the names that it gives them. By default, those beside it. */
  externalData?: Record<string, Source>;
}

export type Item = number | bigint | boolean | string;

/** A typed array, or strings. */
export type Items = ort.Tensor.DataType;

/** Items in row-major order. Those of a float16 or bfloat16 tensor come in a Float32Array. */
export interface Tensor {
  type: string;
  dims: number[];
  data: Items;
}

type Nested = ArrayLike<Item> | readonly Nested[];

/** A tensor, nested arrays, or a flat array whose shape the graph tells. */
export type TensorLike = Item | Nested | { data: ArrayLike<Item>; dims: readonly number[]; type?: string };

export type Data = Record<string, TensorLike> | Map<string, TensorLike>;
