/** The module that build-kernels.mjs compiles. custom_ops/wasm/exports.cc describes its functions. */
export interface Module {
  wasmMemory: WebAssembly.Memory;
  UTF8ToString(address: number): string;
  _poolgrad_error(): number;
  _poolgrad_use_threads(threads: number): number;
  _poolgrad_allocate(bytes: number): number;
  _poolgrad_free(address: number): void;
  _poolgrad_copy(to: number, toStep: number, from: number, fromStep: number, count: number, bytes: number): void;
  _poolgrad_create_node(name: number, types: number, count: number): number;
  _poolgrad_destroy_node(node: number): void;
  _poolgrad_set_attribute(node: number, name: number, kind: number, value: number, bytes: number): number;
  _poolgrad_request(length: number): number;
  _poolgrad_run(node: number, spare: number): number;
}

export default function load(options?: { wasmBinary?: Uint8Array }): Promise<Module>;
