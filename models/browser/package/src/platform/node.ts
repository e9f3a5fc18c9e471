/** Files and the runtime under Node. Bundlers take web.ts in its place. */

import { readFile, realpath } from "node:fs/promises";
import { dirname, join, sep } from "node:path";
import { fileURLToPath } from "node:url";
import { writeFile } from "atomically";
import type { Module } from "#wasm";
import { UsageError } from "../errors.js";
import type { Backend, Bytes } from "../types.js";

const pathOf = (place: string | URL) => (typeof place === "string" ? place : fileURLToPath(place));

export async function loadRuntime(backend: Backend): Promise<typeof import("onnxruntime-web")> {
  if (backend === "webgpu") throw new UsageError('onnxruntime-web has no WebGPU under Node; use "wasm"');
  return import("onnxruntime-web");
}

export async function loadKernels(): Promise<Module> {
  const { default: load } = await import("#wasm");
  return load({ wasmBinary: await readFile(new URL("../wasm/kernels.wasm", import.meta.url)) });
}

export async function read(place: string | URL): Promise<Bytes> {
  return readFile(place);
}

export async function readBeside(model: string | URL, location: string): Promise<Bytes> {
  const folder = await realpath(dirname(pathOf(model)));
  const path = await realpath(join(folder, location));
  if (!path.startsWith(join(folder, sep))) throw new Error("it leads out of the model's directory");
  return readFile(path);
}

export async function write(place: string | URL, bytes: Uint8Array): Promise<void> {
  await writeFile(pathOf(place), bytes);
}
