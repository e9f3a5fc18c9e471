/** Says how training stands, and offers just what can be done now. */

import { plotLosses } from "./charts.js";
import { groups } from "./classes.js";
import type { Coach } from "./coach.js";
import { counted, find, setText } from "./dom.js";
import { holds } from "./link.js";
import { STEPS } from "./net.js";
import { kept } from "./store.js";

export const BACKENDS = { wasm: "WebAssembly", webgpu: "WebGPU" };

function stateOf({ fault, run, backend, net }: Coach): [state: string, text: string] {
  const [name, steps] = [BACKENDS[backend], net.losses.length];
  if (fault) return ["failed", `The net could not run on ${name}. If you were offline, try again. The cause: ${fault}`];
  if (run?.hasBegun) return ["training", `Training on ${name}…`];
  if (run) return ["loading", `Loading ${name}. Training starts when it is here…`];
  if (!holds(backend, net)) return ["loading", `Loading ${name}…`];
  if (!steps) return ["ready", `Ready to train on ${name}.`];
  const isEarly = net.crops && steps < STEPS;
  const done = isEarly ? `Only ${steps} of ${STEPS} steps are done` : `Trained for ${counted(steps, "step")}`;
  return ["ready", `${done}. Running on ${name}.`];
}

function caveats({ net, changed }: Coach): string {
  const all = groups();
  const empty = all.filter(({ pictures }) => !pictures.length).map(({ label }) => `“${label}”`);
  const isTrained = net.losses.length > 0;
  return [
    isTrained && changed && `The ${changed} have changed since the net was trained. Train again to start afresh.`,
    !changed && !net.crops && "This net does not scale drawings to their ink. Start over for one that does.",
    empty.length && empty.length < all.length && `Training leaves out what has no pictures: ${empty.join(", ")}.`,
  ]
    .filter(Boolean)
    .join(" ");
}

export function showStatus(coach: Coach): void {
  const [{ run, net, fault }, [state, text]] = [coach, stateOf(coach)];
  find("#status").dataset.state = state;
  setText("#status", text);
  setText("#caveats", caveats(coach));
  setText("#train", run ? "Training…" : !net.losses.length ? "Train" : coach.changed ? "Train again" : "Train more");
  const offered = { train: !run, stop: run, reset: !run && kept.training, download: !run && coach.known.size };
  for (const [id, isOffered] of Object.entries(offered)) find(`#${id}`).ariaDisabled = String(!isOffered);
  find("#restore").hidden = !!run || !kept.earlier;
  find("#retry").hidden = !fault;
  find<HTMLSelectElement>("#backend").disabled = !!run;
  plotLosses(net.losses, Math.max(run?.goal ?? 0, net.losses.length) || STEPS);
}
