/** Reads and writes safetensors files: the size of a JSON header, the header, and the tensors' bytes. */

import { create } from "@bufbuild/protobuf";
import { TensorProtoSchema } from "onnx-buf";
import { ModelError, messageOf, show } from "./errors.js";
import { type Annotated, checkFormat } from "./model-file.js";
import type { Tensors } from "./session.js";
import { bytesOf, decodeTensor, HELD_TYPES, shortName, typeCode } from "./tensors.js";
import type { Bytes } from "./types.js";

export interface StateFile extends Annotated {
  tensors: Tensors;
}

interface Entry {
  dtype: string;
  shape: number[];
  data_offsets: [number, number];
}

/** The bytes that hold the header's size. The header is padded to a multiple of them. */
const PREFIX = 8;

const dtypeOf = (type: string) => (type === "bool" ? "BOOL" : shortName(type).toUpperCase());

export function parseState(bytes: Bytes): StateFile {
  const file: StateFile = { tensors: new Map(), metadataProps: [] };
  try {
    const start = PREFIX + Number(new DataView(bytes.buffer, bytes.byteOffset, PREFIX).getBigUint64(0, true));
    if (start > bytes.length) throw new Error("it has no whole header");
    const { __metadata__, ...entries } = JSON.parse(new TextDecoder().decode(bytes.subarray(PREFIX, start)));
    file.metadataProps = Object.entries<string>(__metadata__ ?? {}).map(([key, value]) => ({ key, value }));
    for (const [name, { dtype, shape, data_offsets: offsets }] of Object.entries<Entry>(entries)) {
      const type = HELD_TYPES.find((each) => dtypeOf(each) === dtype);
      if (!type) throw new Error(`${show(name)} has the type ${show(dtype)}`);
      const rawData = bytes.subarray(start + offsets[0], start + offsets[1]);
      const stored = create(TensorProtoSchema, { name, dataType: typeCode(type), dims: shape.map(BigInt), rawData });
      file.tensors.set(name, decodeTensor(stored));
    }
  } catch (cause) {
    throw new ModelError(`the file is not a whole state file from saveState: ${messageOf(cause)}`, { cause });
  }
  checkFormat(file);
  return file;
}

export function writeState({ tensors, metadataProps }: StateFile): Bytes {
  const header: Record<string, unknown> = {
    __metadata__: Object.fromEntries(metadataProps.map(({ key, value }) => [key, value])),
  };
  const parts = new Map<Bytes, number>();
  let end = 0;
  for (const [name, tensor] of tensors) {
    const part = bytesOf(tensor);
    header[name] = { dtype: dtypeOf(tensor.type), shape: tensor.dims, data_offsets: [end, end + part.length] };
    parts.set(part, end);
    end += part.length;
  }
  const text = new TextEncoder().encode(JSON.stringify(header));
  const start = PREFIX + Math.ceil(text.length / PREFIX) * PREFIX;
  const bytes = new Uint8Array(start + end).fill(" ".charCodeAt(0), 0, start);
  new DataView(bytes.buffer).setBigUint64(0, BigInt(start - PREFIX), true);
  bytes.set(text, PREFIX);
  for (const [part, offset] of parts) bytes.set(part, start + offset);
  return bytes;
}
