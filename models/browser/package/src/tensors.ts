/** Tensors in their three forms: ONNX's messages, onnxruntime's typed arrays and the caller's numbers. */

import { create } from "@bufbuild/protobuf";
import { Float16Array } from "@petamoriken/float16";
import { type TensorProto, TensorProto_DataTypeSchema, TensorProtoSchema } from "onnx-buf";
import { ModelError, show } from "./errors.js";
import type { Bytes, Item, Items, Tensor } from "./types.js";

export type Numbers = Exclude<Items, string[]>;
type NumbersClass = {
  new (source: number | ArrayBuffer, offset?: number, length?: number): Numbers;
  BYTES_PER_ELEMENT: number;
};
type Field = "floatData" | "doubleData" | "int32Data" | "int64Data" | "uint64Data";

/** The array that holds each type's bits, and the field that holds them where a file has no raw data. */
const STORAGE: Record<string, [NumbersClass, Field]> = {
  float32: [Float32Array, "floatData"],
  float64: [Float64Array, "doubleData"],
  float16: [Uint16Array, "int32Data"],
  bfloat16: [Uint16Array, "int32Data"],
  bool: [Uint8Array, "int32Data"],
  int8: [Int8Array, "int32Data"],
  int16: [Int16Array, "int32Data"],
  int32: [Int32Array, "int32Data"],
  int64: [BigInt64Array, "int64Data"],
  uint8: [Uint8Array, "int32Data"],
  uint16: [Uint16Array, "int32Data"],
  uint32: [Uint32Array, "uint64Data"],
  uint64: [BigUint64Array, "uint64Data"],
};

/** The types that a `Tensor` holds in a typed array. */
export const HELD_TYPES = Object.keys(STORAGE);

const TYPE_NAMES = new Map(
  TensorProto_DataTypeSchema.values.map(({ number, name }) => [
    number,
    { FLOAT: "float32", DOUBLE: "float64" }[name] ?? name.toLowerCase(),
  ]),
);
const TYPE_CODES = new Map([...TYPE_NAMES].map(([code, name]) => [name, code]));

export const typeName = (code: number) => TYPE_NAMES.get(code) ?? `type ${code}`;
export const typeCode = (type: string) => TYPE_CODES.get(type) as number;
export const arrayOf = (type: string) => storageOf(type)[0];

/** Such as f32, bf16 and u8. */
export const shortName = (type: string) => type.replace("bool", "b8").replace(/(f)loat|(u)int|(i)nt/, "$1$2$3");
export const isFloat = (type: string) => type.includes("float");
export const isHalf = (type: string) => type.endsWith("float16");
export const sizeOf = (dims: readonly number[]) => dims.reduce((size, dim) => size * dim, 1);

function storageOf(type: string): [NumbersClass, Field] {
  const storage = STORAGE[type];
  if (!storage) throw new ModelError(`onnxruntime-web holds ${type} only as a constant, not as an input`);
  return storage;
}

/** The items in the array that a `Tensor` of this type has. An array that is one already is not copied. */
export function convert(type: string, items: ArrayLike<Item>): Items {
  if (type === "string") return Array.from(items, String);
  if (isHalf(type)) return fromHalf(type, toHalf(type, items));
  const [Class] = storageOf(type);
  if (items instanceof Class) return items;
  const converted = new Class(items.length);
  const cast = type.endsWith("int64") ? BigInt : Number;
  for (let at = 0; at < items.length; at++) converted[at] = cast(items[at] ?? 0);
  return converted;
}

export function toHalf(type: string, items: ArrayLike<Item>): Uint16Array {
  if (type === "float16") return new Uint16Array(Float16Array.from(items, Number).buffer);
  const bits = new Uint32Array(Float32Array.from(items, Number).buffer);
  return Uint16Array.from(bits, (word) => (word + 0x7fff + ((word >>> 16) & 1)) >>> 16); // ties go to even
}

export function fromHalf(type: string, bits: Uint16Array): Float32Array {
  if (type === "float16") return Float32Array.from(new Float16Array(bits.slice().buffer));
  return new Float32Array(Uint32Array.from(bits, (half) => half << 16).buffer);
}

export function decodeTensor(stored: TensorProto): Tensor {
  const [type, dims] = [typeName(stored.dataType), stored.dims.map(Number)];
  const fill = <T extends { length: number }>(items: T, each = 1): T => {
    if (items.length === sizeOf(dims) * each) return items;
    throw new ModelError(`the data of ${show(stored.name)} does not fill its shape [${dims.join(", ")}]`);
  };
  if (type === "string") return { type, dims, data: fill(stored.stringData).map((s) => new TextDecoder().decode(s)) };
  const [Class, field] = storageOf(type);
  // The copy aligns the bytes.
  const bits = stored.rawData.length
    ? new Class(new Uint8Array(fill(stored.rawData, Class.BYTES_PER_ELEMENT)).buffer)
    : convert(isHalf(type) ? "uint16" : type, fill(stored[field]));
  return { type, dims, data: isHalf(type) ? fromHalf(type, bits as Uint16Array) : bits };
}

export function bytesOf({ type, data }: Tensor): Bytes {
  const bits = isHalf(type) ? toHalf(type, data) : (data as Numbers);
  return new Uint8Array(bits.buffer as ArrayBuffer, bits.byteOffset, bits.byteLength);
}

/** A message like `stored`, with other contents. */
export function encodeTensor(stored: TensorProto, tensor: Tensor): TensorProto {
  const { name, dataType, metadataProps } = stored;
  const dims = tensor.dims.map(BigInt);
  return create(TensorProtoSchema, { name, dataType, metadataProps, dims, rawData: bytesOf(tensor) });
}

export function scalar(type: string, value: Item): Tensor {
  return { type, dims: [], data: convert(type, [value]) };
}

export function isAllFinite({ type, data }: Tensor): boolean {
  return !isFloat(type) || (data as Float32Array).every(Number.isFinite);
}
