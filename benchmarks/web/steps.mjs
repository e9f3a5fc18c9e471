// steps.mjs SIDE BATCH [STEP_GRAPH]: answers each line of input with a step's loss and seconds.
import { readFile } from "node:fs/promises";
import { createInterface } from "node:readline";
import * as peers from "./peers.mjs";

const WORKSPACE = "../../models/browser";
const [side, batchFile, graph] = process.argv.slice(2);
const batch = JSON.parse(await readFile(batchFile));
if (!batch.input.data.every(Number.isInteger)) batch.input.data = Float32Array.from(batch.input.data);

async function ours() {
  const { Trainer } = await import(`${WORKSPACE}/package/dist/index.js`);
  const { loadRuntime } = await import(`${WORKSPACE}/package/dist/platform/node.js`);
  const { Memory } = await import(`${WORKSPACE}/package/dist/kernels/memory.js`);
  (await loadRuntime("wasm")).env.wasm.numThreads = 1;
  if (side === "alone") Memory.load = () => Promise.reject(new Error("they are left out"));
  console.warn = (message) => {
    if (side !== "alone") throw new Error(message);
  };
  const trainer = await Trainer.create(graph);
  return () => trainer.step(batch);
}

const step = await (graph ? ours() : peers[side](batch));
for await (const _ of createInterface({ input: process.stdin })) {
  const began = performance.now();
  console.log(await step(), (performance.now() - began) / 1000);
}
