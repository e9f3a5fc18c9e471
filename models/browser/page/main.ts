/** Ties the page's three parts to the worker and the store. */

import { proxy, wrap } from "comlink";
import type { Backend } from "onnx-poolgrad";
import { plotLosses, showChances, showSaliency } from "./charts.js";
import { ClassList, nameOf } from "./classes.js";
import { find, make, messageOf, notify } from "./dom.js";
import { STEPS } from "./net.js";
import { Pad } from "./pad.js";
import { type Class, forget, keep, recall } from "./store.js";
import type { Learner } from "./worker.js";

type State = "loading" | "ready" | "training" | "failed";

const BACKENDS = { wasm: "WebAssembly", webgpu: "WebGPU" };
const SAVE_EVERY_MS = 2000;

const { kept, classes, pictures } = await recall();
const teachPad = new Pad(find("#teach-pad"), "Drawing pad for examples", kept["pad/teach-pad"]);
const tryPad = new Pad(find("#try-pad"), "Drawing pad for a new picture", kept["pad/try-pad"]);
const list = new ClassList(teachPad, classes, pictures);
const chooser = find<HTMLSelectElement>("#backend");
const worker = new Worker(new URL("./worker.ts", import.meta.url), { type: "module" });
const learner = wrap<Learner>(worker);

let training = kept.training;
let state: State = "loading";
let wantsToStop = false;
/** The classes of the net that the worker holds, once it has learnt something. */
let learnt: Class[] | undefined;
const answering = { isBusy: false, isWanted: false };

const backend = () => chooser.value as Backend;
const idsOf = (items: Class[]) => items.map(({ id }) => id).join();
const isUpToDate = () => idsOf(training?.classes ?? []) === idsOf(list.filled().map(({ item }) => item));

function setState(next: State, text: string): void {
  state = next;
  Object.assign(find("#status"), { textContent: text }).dataset.state = state;
  const isBusy = state === "loading" || state === "training";
  // It is never disabled, which would take the keyboard's focus away.
  find("#train").textContent = state === "training" ? "Stop" : training && isUpToDate() ? "Train more" : "Train";
  find<HTMLButtonElement>("#reset").disabled = isBusy || !training;
  find<HTMLButtonElement>("#download").disabled = isBusy || !learnt;
  chooser.disabled = state === "training";
}

function settle(): void {
  const name = BACKENDS[backend()];
  if (!training) setState("ready", `Ready to train on ${name}.`);
  else if (isUpToDate()) setState("ready", `Trained for ${training.losses.length} steps. Running on ${name}.`);
  else setState("ready", `The classes have changed, so training will start afresh. Running on ${name}.`);
  answer();
}

function fail(fault: unknown): void {
  setState("failed", `Something went wrong on ${BACKENDS[backend()]}: ${messageOf(fault)}`);
}

let lastLoad = Promise.resolve();

/** Gives the worker the kept net, or a fresh one, on the chosen backend. */
function load(): Promise<void> {
  learnt = undefined;
  setState("loading", `Loading ${BACKENDS[backend()]}…`);
  plotLosses(training?.losses ?? [], training?.losses.length ?? STEPS);
  const opening: Promise<void> = lastLoad
    .then(() => learner.open(backend(), training?.classes.length ?? 0, training?.checkpoint))
    .then(() => {
      if (lastLoad !== opening) return;
      learnt = training?.classes;
      settle();
    })
    .catch(fail);
  lastLoad = opening;
  return opening;
}

async function train(): Promise<void> {
  const filled = list.filled();
  if (filled.length < 2) return notify("Give at least two classes a picture each, or use the sample sketches.");
  const [items, earlier] = [filled.map(({ item }) => item), isUpToDate() ? training : undefined];
  const losses = [...(earlier?.losses ?? [])];
  const [steps, mustOpen] = [losses.length + STEPS, !earlier || !learnt];
  let savedAt = performance.now();
  const save = async () => {
    training = { classes: items, losses: [...losses], checkpoint: await learner.checkpoint() };
    await keep("training", training);
    savedAt = performance.now();
  };
  const report = async (loss: number) => {
    losses.push(loss);
    plotLosses(losses, steps);
    if (performance.now() - savedAt > SAVE_EVERY_MS) await save();
    return wantsToStop;
  };

  notify();
  [wantsToStop, learnt] = [false, undefined];
  setState("training", `Training on ${BACKENDS[backend()]}…`);
  if (mustOpen) await learner.open(backend(), items.length, earlier?.checkpoint);
  learnt = items;
  await learner.train(
    filled.map(({ images }) => images),
    proxy(report),
  );
  await save();
  plotLosses(losses, losses.length);
  settle();
}

/** Answers for the latest picture only, however fast it changes. */
async function answer(): Promise<void> {
  answering.isWanted = true;
  if (answering.isBusy) return;
  answering.isBusy = true;
  find("#try").ariaBusy = "true";
  while (answering.isWanted) {
    answering.isWanted = false;
    await showAnswer().catch((fault) => notify(`The picture could not be judged: ${messageOf(fault)}`));
  }
  answering.isBusy = false;
  find("#try").ariaBusy = "false";
}

async function showAnswer(): Promise<void> {
  const [image, items] = [tryPad.picture(), learnt?.map((item) => list.current(item))];
  const { chances = [], saliency } = image && items ? await learner.explain(image) : {};
  const winner = items?.[chances.indexOf(Math.max(...chances))];
  const hint = items ? "Draw or drop a picture here." : "Train the net first.";
  find("#verdict").textContent = winner ? `It looks like “${nameOf(winner)}”.` : hint;
  showChances(items ?? [], chances);
  showSaliency(saliency);
}

async function download(): Promise<void> {
  const model = await learner.model(learnt?.map((item) => nameOf(list.current(item))) ?? []);
  make("a", { href: URL.createObjectURL(new Blob([model])), download: "model.onnx" }).click();
}

find("#train").addEventListener("click", async () => {
  while (state === "loading") await lastLoad;
  if (state === "training") wantsToStop = true;
  else await train().catch(fail);
});
find("#reset").addEventListener("click", () => {
  training = undefined;
  forget("training");
  find("#train").focus();
  load();
});
find("#download").addEventListener("click", () => download().catch(fail));
find("#notice button").addEventListener("click", () => notify());
chooser.addEventListener("change", () => {
  keep("backend", backend());
  load();
});
worker.addEventListener("error", () => fail("the worker could not start"));
// A file that misses its target would otherwise replace the page.
for (const kind of ["dragover", "drop"]) addEventListener(kind, (event) => event.preventDefault());
tryPad.onChange = answer;
list.onChange = () => state === "ready" && settle();

if (await navigator.gpu?.requestAdapter()) {
  Object.assign(find("option[value=webgpu]"), { disabled: false, textContent: BACKENDS.webgpu });
  chooser.value = kept.backend ?? "wasm";
}
load();
