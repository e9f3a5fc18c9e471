/** Reads and writes ONNX files. */

import { clearField, create, fromBinary, toBinary } from "@bufbuild/protobuf";
import {
  type ModelProto,
  ModelProtoSchema,
  StringStringEntryProtoSchema,
  type TensorProto,
  TensorProto_DataLocation,
  TensorProtoSchema,
} from "onnx-buf";
import { read, readBeside } from "#platform";
import { ModelError, messageOf, show, UsageError } from "./errors.js";
import { changed, type Model, storedTensors } from "./graph.js";
import type { Bytes, Source } from "./types.js";

export const DOMAIN = "onnx_poolgrad";

const FORMAT_VERSION = 2;
const LARGEST_FILE = 2 ** 31 - 2 ** 24;
const OTHER_FILES: [RegExp, string][] = [
  [/^$/, "empty"],
  [/^\s*</, "a web page, not an ONNX model; check its address"],
  [/^version https:/, "a Git LFS pointer; run `git lfs pull`"],
  [/^PK/, "a zip archive, such as a PyTorch checkpoint, not an ONNX model"],
  [/^.{4}ORTM/s, "in the .ort format, not an ONNX model"],
];

/** A model, or a state file. */
export interface Annotated {
  metadataProps: { key: string; value: string }[];
}

const isPlace = (source: unknown) => typeof source === "string" || source instanceof URL;

export const isSource = (source: unknown): source is Source =>
  isPlace(source) || source instanceof Uint8Array || source instanceof ArrayBuffer || source instanceof Blob;

/** Bytes of our own, which the caller cannot change later. */
export async function readBytes(source: Source): Promise<Bytes> {
  if (!isSource(source)) throw new UsageError(`the file is ${show(source)}, expected bytes, a Blob, a path or a URL`);
  if (source instanceof Blob) return new Uint8Array(await source.arrayBuffer());
  if (!isPlace(source)) return source instanceof ArrayBuffer ? new Uint8Array(source.slice(0)) : new Uint8Array(source);
  return read(source).catch((cause) => {
    throw new ModelError(`cannot read ${show(String(source))}: ${messageOf(cause)}`, { cause });
  });
}

/** The model, with all its external data inside it. */
export async function readModel(source: Source, externalData: Record<string, Source> = {}): Promise<Model> {
  const model = parseModel(await readBytes(source));
  checkFormat(model);
  const outside = storedTensors(model).filter((each) => each.dataLocation === TensorProto_DataLocation.EXTERNAL);
  checkSize(outside.reduce((total, tensor) => total + Number(externalEntry(tensor, "length") ?? 0), 0));
  const files = new Map<string, Bytes>();
  for (const tensor of outside) {
    const location = externalEntry(tensor, "location") ?? "";
    const file = files.get(location) ?? (await readExternal(source, location, externalData));
    files.set(location, file);
    takeIn(tensor, file, location);
  }
  // The garbage collector would come too late for the first step. Under Node, small files may share a buffer.
  for (const { buffer, length } of files.values()) {
    if (length > 2 ** 20) (buffer as { transfer?(bytes: number): unknown }).transfer?.(0);
  }
  return model;
}

export function parseModel(bytes: Uint8Array): Model {
  const start = String.fromCharCode(...bytes.subarray(0, 16));
  const other = OTHER_FILES.find(([pattern]) => pattern.test(start));
  if (other) throw new ModelError(`the file is ${other[1]}`);
  let model: ModelProto;
  try {
    model = fromBinary(ModelProtoSchema, bytes);
  } catch (cause) {
    throw new ModelError(`the file is not an ONNX model, or is cut short: ${messageOf(cause)}`, { cause });
  }
  if (!model.graph || !model.opsetImport.length) throw new ModelError("the file is not an ONNX model, or is cut short");
  return model as Model;
}

export function writeModel(model: Model): Bytes {
  checkSize(storedTensors(model).reduce((total, tensor) => total + tensor.rawData.length, 0));
  return toBinary(ModelProtoSchema, model);
}

export function checkFormat(file: Annotated): void {
  const version = metadata(file, "format") ?? FORMAT_VERSION;
  if (!(Number(version) <= FORMAT_VERSION)) {
    throw new ModelError(`the file has format ${show(version)}, which needs a later version of this package`);
  }
}

export const entryOf = (file: Annotated, key: string) => file.metadataProps.find((entry) => entry.key === key)?.value;

/** One of our entries. */
export const metadata = (file: Annotated, name: string) => entryOf(file, `${DOMAIN}.${name}`);

/** One of our entries that holds JSON, as `parse` reads it. */
export function jsonMetadata<T>(file: Annotated, key: string, parse: (fields: never) => T): T | undefined {
  const text = metadata(file, key);
  try {
    return text === undefined ? undefined : parse(JSON.parse(text) as never);
  } catch (cause) {
    const message = `the metadata entry ${DOMAIN}.${key} is damaged, or from a later version`;
    throw new ModelError(message, { cause });
  }
}

export function withMetadata<T extends Annotated>(file: T, name: string, fields: unknown): T {
  return withEntries(file, { [`${DOMAIN}.${name}`]: JSON.stringify(fields) });
}

/** An entry that is undefined goes. */
export function withEntries<T extends Annotated>(file: T, entries: Record<string, string | undefined>): T {
  const metadataProps = file.metadataProps.filter(({ key }) => !Object.hasOwn(entries, key));
  for (const [key, value] of Object.entries(entries)) {
    if (value !== undefined) metadataProps.push(create(StringStringEntryProtoSchema, { key, value }));
  }
  return changed(file, { metadataProps } as Partial<T>);
}

function checkSize(bytes: number): void {
  if (bytes > LARGEST_FILE) throw new ModelError(`the weights take ${bytes} bytes, and the limit here is 2 GB`);
}

function externalEntry(tensor: TensorProto, key: string): string | undefined {
  return tensor.externalData.find((entry) => entry.key === key)?.value;
}

async function readExternal(model: Source, location: string, given: Record<string, Source>): Promise<Bytes> {
  if (Object.hasOwn(given, location)) return readBytes(given[location] as Source);
  const file = `the model's data file ${show(location)}`;
  if (!isPlace(model)) throw new ModelError(`${file} is missing; pass it in the option externalData`);
  if (/^[\\/]|(^|[\\/])\.\.([\\/]|$)/.test(location))
    throw new ModelError(`${file} leads out of the model's directory`);
  return readBeside(model, location).catch((cause) => {
    throw new ModelError(`cannot read ${file}: ${messageOf(cause)}`, { cause });
  });
}

function takeIn(tensor: TensorProto, file: Bytes, location: string): void {
  const start = Number(externalEntry(tensor, "offset") ?? 0);
  const end = start + Number(externalEntry(tensor, "length") ?? file.length - start);
  if (!(start >= 0 && start <= end && end <= file.length)) {
    throw new ModelError(`the model's data file ${show(location)} is too short for ${show(tensor.name)}`);
  }
  // A copy, which goes once the kernels have taken the tensor over. A Buffer's own `slice` makes none.
  tensor.rawData = new Uint8Array(file.subarray(start, end));
  tensor.externalData = [];
  clearField(tensor, TensorProtoSchema.field.dataLocation);
}
