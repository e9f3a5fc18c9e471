/** The line to the worker. Calls take turns, and after a fault the next one gets a new worker. */

import { type Remote, wrap } from "comlink";
import type { Backend } from "onnx-poolgrad";
import { type Training, versionOf } from "./store.js";
import type { Learner } from "./worker.js";

let link: ReturnType<typeof connect> | undefined;
let lastTurn: Promise<unknown> = Promise.resolve();

function connect() {
  const worker = new Worker(new URL("./worker.ts", import.meta.url), { type: "module" });
  return { worker, learner: wrap<Learner>(worker), backend: "", version: "" };
}

export const holds = (backend: Backend, net: Training) => link?.backend === backend && link.version === versionOf(net);

/** Does `work` once the worker holds `net`. The work may add steps to it. */
export function withNet<T>(
  backend: Backend,
  net: Training,
  work: (learner: Remote<Learner>) => Promise<T>,
): Promise<T> {
  const turn = async (line: ReturnType<typeof connect>) => {
    if (!holds(backend, net)) {
      line.version = "";
      await line.learner.open(backend, net);
    }
    const result = await work(line.learner);
    Object.assign(line, { backend, version: versionOf(net) });
    return result;
  };
  const result = lastTurn.then(
    () =>
      new Promise<T>((resolve, reject) => {
        link ??= connect();
        link.worker.onerror = ({ message }) => reject(new Error(message ?? "the worker's script did not load"));
        turn(link).then(resolve, reject);
      }),
  );
  // onnxruntime-web never tries a failed download again.
  lastTurn = result.catch(() => {
    link?.worker.terminate();
    link = undefined;
  });
  return result;
}
