/** Runs a part of a model. */

import { TensorProto_DataType } from "onnx-buf";
import type * as ort from "onnxruntime-web";
import { loadRuntime } from "#platform";
import { type Engine, openOrt, type Value, type Values } from "./engine.js";
import { DataError, messageOf, PoolGradError, show, UsageError } from "./errors.js";
import { changed, type Model, makeNode, namesOf, renamed, slotOf, typedValue, withGraph } from "./graph.js";
import { openKernels, wantsKernels } from "./kernels/engine.js";
import { isOptional } from "./roles.js";
import { decodeTensor, fromHalf, toHalf } from "./tensors.js";
import type { Backend, Items, Tensor } from "./types.js";

export type { Value, Values };
export type Tensors = Map<string, Tensor>;

let lastTurn: Promise<unknown> = Promise.resolve();

/** onnxruntime-web does one thing at a time, over all its sessions, so every public call waits its turn. */
export function inTurn<T>(work: () => Promise<T>): Promise<T> {
  const result = lastTurn.then(work);
  lastTurn = result.catch(() => {});
  return result;
}

/** Holds the sessions of one trainer or predictor, which is its `owner`. */
export class Runtime {
  #sessions: Map<string, Session> | undefined = new Map();

  private constructor(
    private readonly owner: string,
    readonly backend: Backend,
    readonly api: typeof ort,
  ) {}

  static async load(owner: string, backend: Backend = "wasm"): Promise<Runtime> {
    if (backend !== "wasm" && backend !== "webgpu") {
      throw new UsageError(`the backend is ${show(backend)}, expected "wasm" or "webgpu"`);
    }
    const api = await loadRuntime(backend);
    const { gpu } = globalThis.navigator ?? {};
    if (backend === "webgpu" && !(await gpu?.requestAdapter())) {
      throw new UsageError("this browser offers no WebGPU here; it needs a GPU, and a page on https or localhost");
    }
    return new Runtime(owner, backend, api);
  }

  inTurn<T>(work: () => Promise<T>): Promise<T> {
    return inTurn(() => {
      if (!this.#sessions) throw new UsageError(`the ${this.owner} has been released`);
      return work();
    });
  }

  /** Opens the `part` when its `key` is first asked for. */
  async session(key: string, part: () => Model, fed: Iterable<string>, resident?: string[]): Promise<Session> {
    const session = this.#sessions?.get(key) ?? (await Session.open(this, part(), fed, resident));
    this.#sessions?.set(key, session);
    return session;
  }

  async release(): Promise<void> {
    for (const { engine } of this.#sessions?.values() ?? []) await engine.release();
    this.#sessions = undefined;
  }

  toValue({ type, dims, data }: Tensor): Value {
    const items = type === "float16" ? toHalf(type, data) : data;
    return new this.api.Tensor((type === "bfloat16" ? "float32" : type) as ort.Tensor.Type, items, dims);
  }
}

/** A value that lay on the GPU moves to the CPU. The result may share its items. */
export async function toTensor(value: Value, type: string = value.type): Promise<Tensor> {
  const items = await value.getData(true);
  if (value.type !== "float16") return { type, dims: [...value.dims], data: items as Items };
  const { buffer, byteOffset, length } = items as Uint16Array;
  return { type, dims: [...value.dims], data: fromHalf(type, new Uint16Array(buffer, byteOffset, length)) };
}

export class Session {
  private constructor(
    private readonly runtime: Runtime,
    readonly engine: Engine,
    private readonly defaults: Tensors,
  ) {}

  /** Stored inputs that are not `fed` become constants. The `resident` outputs stay where they are computed. */
  static async open(runtime: Runtime, part: Model, fed: Iterable<string>, resident: string[] = []): Promise<Session> {
    const [isFed, isStored] = [new Set(fed), new Set(namesOf(part.graph.initializer))];
    const optional = namesOf(part.graph.input).filter((name) => isOptional(name) && !isFed.has(name));
    const stored = part.graph.initializer.filter(({ name }) => optional.includes(name));
    const defaults: Tensors = new Map(stored.map((tensor) => [tensor.name, decodeTensor(tensor)]));
    for (const name of defaults.keys()) isFed.add(name);
    // onnxruntime-web refuses to feed an input that has a default.
    const model = withGraph(changed(part, { metadataProps: [] }), {
      input: part.graph.input.filter(({ name }) => isFed.has(name) || !isStored.has(name)),
      initializer: part.graph.initializer.filter(({ name }) => !isFed.has(name)),
    });
    const open = wantsKernels(runtime, model) ? openKernels : openOrt;
    return new Session(runtime, await open(runtime, widened(model), resident), defaults);
  }

  /** Takes each input from `data`, or else from `state`. */
  async run(data: Tensors, state: Values = new Map()): Promise<Values> {
    const feeds = this.engine.inputNames.map((name) => {
      const given = data.get(name) ?? this.defaults.get(name);
      return [name, given ? this.runtime.toValue(given) : (state.get(name) as Value)] as const;
    });
    try {
      return await this.engine.run(new Map(feeds));
    } catch (cause) {
      if (cause instanceof PoolGradError) throw cause;
      const shapes = [...data].map(([name, { dims }]) => `${show(name)} [${dims.join(", ")}]`).slice(0, 8);
      throw new DataError(`the graph cannot run on ${shapes.join(", ")}: ${messageOf(cause)}`, { cause });
    }
  }

  /** As `run`, with all results on the CPU. */
  async compute(data: Tensors, state?: Values): Promise<Tensors> {
    const results: Tensors = new Map();
    for (const [name, value] of await this.run(data, state)) results.set(name, await toTensor(value));
    return results;
  }
}

/** JavaScript has no bfloat16, so such inputs and outputs cross as float32, which holds them exactly. */
function widened(model: Model): Model {
  const { FLOAT, BFLOAT16 } = TensorProto_DataType;
  const { input, output } = model.graph;
  const narrow = (values: typeof input) => namesOf(values.filter((value) => slotOf(value).type === "bfloat16"));
  const inner = (name: string) => `${name}/bfloat16`;
  const names = new Map(narrow([...input, ...output]).map((name) => [name, inner(name)]));
  if (!names.size) return model;
  const wide = (value: (typeof input)[0]) => (names.has(value.name) ? typedValue(value.name, FLOAT) : value);
  const graph = renamed(model.graph, names);
  const node = [
    ...narrow(input).map((name) => makeNode("Cast", [name], inner(name), { to: BFLOAT16 })),
    ...graph.node,
    ...narrow(output).map((name) => makeNode("Cast", [inner(name)], name, { to: FLOAT })),
  ];
  return withGraph(changed(model, { graph }), { node, input: input.map(wide), output: output.map(wide) });
}
