/** Runs a graph that has our operators on our kernels, or where that cannot be, on onnxruntime-web alone. */

import { TensorProto_DataType as Type } from "onnx-buf";
import { type Engine, type Host, isProxied, openOrt, type Value, type Values } from "../engine.js";
import { messageOf, warn } from "../errors.js";
import { allNodes, changed, isRandom, type Model, makeNode, namesOf, typedValue, withGraph } from "../graph.js";
import { DOMAIN } from "../model-file.js";
import { type Held, Memory } from "./memory.js";
import { Program } from "./program.js";
import { hold, Indivisible, Resident, Sessions } from "./stretches.js";

/** The longest that a page's own thread works without a pause, in milliseconds, if it has asked for a proxy. */
const SLICE = 12;

/** Sessions that draw their own random numbers would draw the same ones. */
export function wantsKernels({ backend }: Host, { graph }: Model): boolean {
  const nodes = allNodes(graph.node);
  return backend === "wasm" && nodes.some(({ domain }) => domain === DOMAIN) && !nodes.some((x) => isRandom(graph, x));
}

/** The `resident` outputs stay in the module's memory. */
export async function openKernels(host: Host, model: Model, resident: string[]): Promise<Engine> {
  const threads = await startOrt(host, model);
  const alone = (why: string) => {
    warn(`${why}; the graph runs on onnxruntime-web alone, which is several times slower`);
  };
  const memory = await Memory.load(threads).catch((fault) => alone(`the kernels did not load: ${messageOf(fault)}`));
  if (!memory) return openOrt(host, model);

  const sessions = new Sessions(host, model, memory);
  const [inputNames, outputNames, kept] = [namesOf(model.graph.input), namesOf(model.graph.output), new Set(resident)];
  let whole: Engine | undefined;
  const fallBack = async (fault: unknown) => {
    if (!(fault instanceof Indivisible)) throw fault;
    whole = await openOrt(host, model);
    alone(`the kernels cannot serve this graph, as ${fault.message}`);
    return whole;
  };
  let program: Program;
  try {
    program = new Program(sessions, pauser(host), model.graph);
  } catch (fault) {
    return fallBack(fault);
  }

  async function run(feeds: Values): Promise<Values> {
    const inputs: Held[] = [];
    try {
      for (const name of inputNames) inputs.push(hold(sessions.memory, feeds.get(name) as Value));
      const results: Values = new Map();
      for (const [at, held] of (await program.run(inputs)).entries()) {
        const [name, value] = [outputNames[at] as string, new Resident(sessions.memory, held)];
        results.set(name, kept.has(name) ? value : new host.api.Tensor(value.type, value.data.slice(), value.dims));
        if (!kept.has(name)) value.dispose();
      }
      return results;
    } finally {
      for (const held of inputs) sessions.memory.drop(held);
    }
  }

  return {
    inputNames,
    givesTensors: true,
    run: (feeds) => whole?.run(feeds) ?? run(feeds).catch(async (fault) => (await fallBack(fault)).run(feeds)),
    async release() {
      await whole?.release();
      await sessions.release();
    },
  };
}

/** So a failed download shows at once. Returns the number of threads that onnxruntime-web has settled on. */
async function startOrt(host: Host, model: Model): Promise<number> {
  const [input, output] = [[typedValue("x", Type.FLOAT)], [typedValue("y", Type.FLOAT)]];
  const graph = { node: [makeNode("Identity", ["x"], "y")], input, output, initializer: [], valueInfo: [] };
  await (await openOrt(host, withGraph(changed(model, { functions: [] }), graph))).release();
  return globalThis.crossOriginIsolated === false ? 1 : (host.api.env.wasm.numThreads ?? 1);
}

/** A timer would not do: a tab in the background gets one a second. */
function pauser(host: Host): () => Promise<void> | undefined {
  if (!isProxied(host)) return () => undefined;
  let due = 0;
  return () => {
    if (performance.now() < due) return undefined;
    const { port1, port2 } = new MessageChannel();
    port2.postMessage(null);
    return new Promise((resolve) => {
      port1.onmessage = () => {
        due = performance.now() + SLICE;
        resolve(port1.close());
      };
    });
  };
}
