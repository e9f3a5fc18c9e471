/** What runs a graph: onnxruntime-web here, or our kernels with its help in kernels/. */

import type * as ort from "onnxruntime-web";
import { ModelError, messageOf, PoolGradError } from "./errors.js";
import { type Model, slotOf } from "./graph.js";
import { writeModel } from "./model-file.js";
import type { Backend } from "./types.js";

/** A tensor of onnxruntime's, which may lie on the GPU, or one in our module's memory. */
export type Value = Pick<ort.Tensor, "type" | "dims" | "data" | "getData" | "dispose">;
export type Values = Map<string, Value>;

export interface Engine {
  readonly inputNames: readonly string[];
  /** False if an output is a sequence or the like. */
  readonly givesTensors: boolean;
  /** Leaves the feeds as they are. */
  run(feeds: Values): Promise<Values>;
  release(): Promise<void>;
}

export interface Host {
  api: typeof ort;
  backend: Backend;
}

const FATAL_ONLY = 4;
const GPU_TYPES = ["float32", "float16"];

/** Whether onnxruntime-web works in a worker of its own, to which it hands over each input's whole buffer. */
export const isProxied = ({ api }: Host) => Boolean(api.env.wasm.proxy) && "document" in globalThis;

/** The `resident` outputs stay on the GPU, if there is one. */
export async function openOrt(host: Host, model: Model, resident: string[] = []): Promise<Engine> {
  const { api, backend } = host;
  const options: ort.InferenceSession.SessionOptions = { executionProviders: [backend], logSeverityLevel: FATAL_ONLY };
  const kept = model.graph.output.map(slotOf).filter((v) => resident.includes(v.name) && GPU_TYPES.includes(v.type));
  if (backend === "webgpu" && kept.length && !isProxied(host)) {
    options.preferredOutputLocation = Object.fromEntries(kept.map(({ name }) => [name, "gpu-buffer"]));
  }
  let session: ort.InferenceSession;
  try {
    session = await api.InferenceSession.create(writeModel(model), options);
  } catch (cause) {
    if (cause instanceof PoolGradError) throw cause;
    throw new ModelError(`onnxruntime-web cannot open the graph: ${messageOf(cause)}`, { cause });
  }
  const feed = (value: Value) => {
    if (isProxied(host)) return new api.Tensor(value.type, value.data.slice(), value.dims);
    return value instanceof api.Tensor ? value : new api.Tensor(value.type, value.data, value.dims);
  };
  return {
    inputNames: session.inputNames,
    givesTensors: session.outputMetadata.every(({ isTensor }) => isTensor),
    async run(feeds) {
      const given = Object.fromEntries([...feeds].map(([name, value]) => [name, feed(value)]));
      return new Map(Object.entries(await session.run(given, { logSeverityLevel: FATAL_ONLY })));
    },
    release: () => session.release(),
  };
}
