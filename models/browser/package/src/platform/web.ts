/** Files and the runtime in a page or a worker. It has the functions of node.ts. */

import type { Module } from "#wasm";
import type { Backend, Bytes } from "../types.js";

/** The WebGPU build is twice the size, so a page loads it only when it is asked for. */
export async function loadRuntime(backend: Backend): Promise<typeof import("onnxruntime-web")> {
  return backend === "webgpu" ? import("onnxruntime-web/webgpu") : import("onnxruntime-web/wasm");
}

export async function loadKernels(): Promise<Module> {
  // If Emscripten's own download fails, it leaves a rejection that nothing can handle.
  const wasmBinary = await read(new URL("../wasm/kernels.wasm", import.meta.url));
  return (await import("#wasm")).default({ wasmBinary });
}

export async function read(place: string | URL): Promise<Bytes> {
  const response = await fetch(place);
  if (!response.ok) throw new Error(`the server answered ${response.status}`);
  return new Uint8Array(await response.arrayBuffer());
}

export async function readBeside(model: string | URL, location: string): Promise<Bytes> {
  const base = new Request(model).url;
  return read(new URL(location.split("/").map(encodeURIComponent).join("/"), base));
}

export async function write(_place: string | URL, _bytes: Uint8Array): Promise<void> {
  throw new Error("a browser has no paths; take the bytes from stepGraph(), inferenceModel() or saveState()");
}
