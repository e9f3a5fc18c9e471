/** All the arithmetic, on a thread of its own, so that the page never waits for it. */

import { expose } from "comlink";
import { type Backend, Predictor, type Tensor, Trainer } from "onnx-poolgrad";
import cropGraph from "../crop.onnx?url&no-inline";
import saliencyGraph from "../saliency.onnx?url";
import webgpu from "../step.onnx?url";
import wasm from "../step-wasm.onnx?url";
import { MOST_CLASSES, rateAt, SIDE } from "./net.js";
import { toCanvas, toPicture } from "./pictures.js";
import { type Outputs, shipped } from "./shipping.js";
import type { Training } from "./store.js";
import { LARGE, randomView, stacked, toInput, toPlanes, within } from "./views.js";

const BATCH = 16;
const NOISY_COPIES = 16;
// The net has an output for every class that there may be. This bias silences the spare ones.
const SILENT = -1e4;

export interface Explanation {
  chances: number[];
  /** The picture as the net gets it. */
  input: Float32Array;
  /** For each cell of the input, from 0 to 1. */
  saliency: Float32Array;
}

const perClass = (value: (index: number) => number) => Array.from({ length: MOST_CLASSES }, (_, index) => value(index));
const itemsOf = (tensor: Tensor | undefined) => tensor?.data as Float32Array;

async function stateOf(checkpoint: Uint8Array, backend: Backend): Promise<Uint8Array> {
  const trainer = await Trainer.create(checkpoint, { backend });
  return trainer.saveState().finally(() => trainer.release());
}

/** Takes one call at a time, and `open` first. */
export class Learner {
  #trainer!: Trainer;
  #explainer!: Predictor;
  #cropper: Predictor | undefined;
  #crop: Uint8Array | undefined;
  #examples: Float32Array[][] = [];

  /** Goes on from the net's state, or else starts afresh. */
  async open(backend: Backend, { classes, state, checkpoint, crops }: Training): Promise<void> {
    for (const part of [this.#trainer, this.#explainer, this.#cropper]) await part?.release();
    this.#trainer = await Trainer.create({ wasm, webgpu }[backend], { backend, maxGradNorm: 1 });
    const fresh = { head_bias: perClass((at) => (at < classes.length ? 0 : SILENT)) };
    await this.#trainer.loadState(state ?? (checkpoint ? await stateOf(checkpoint, backend) : fresh));
    this.#explainer = await Predictor.create(saliencyGraph, { backend });
    this.#crop = crops && new Uint8Array(await (await fetch(cropGraph)).arrayBuffer());
    this.#cropper = this.#crop && (await Predictor.create(this.#crop, { backend }));
  }

  /** Takes each class's pictures, for the steps to come. */
  async study(classes: ImageData[][]): Promise<void> {
    this.#examples = [];
    for (const images of classes) {
      const prepared = [];
      for (const image of images) prepared.push(await this.#prepared(image));
      this.#examples.push(prepared);
    }
  }

  /** Returns the loss. The classes take turns, however many pictures each has. */
  step(step: number): Promise<number> {
    const labels = Array.from({ length: BATCH }, (_, at) => (step * BATCH + at) % this.#examples.length);
    const pick = (from: Float32Array[] = []) => from[Math.floor(Math.random() * from.length)] as Float32Array;
    const input = stacked(labels.map((label) => toInput(pick(this.#examples[label]), randomView())));
    return this.#trainer.step({ input, labels }, { learningRate: rateAt(step) });
  }

  /** Chooses among `outputs`. The map is SmoothGrad's: the size of the winner's gradient, over noisy copies. */
  async explain(image: ImageData, outputs: number[]): Promise<Explanation> {
    const input = toInput(await this.#prepared(image));
    const all = itemsOf((await this.#trainer.predict({ input })).logits);
    const logits = outputs.map((output) => all[output] ?? 0);
    const best = Math.max(...logits);
    const odds = logits.map((logit) => Math.exp(logit - best));
    const total = odds.reduce((sum, each) => sum + each);

    const weights = Object.entries(await this.#trainer.state()).filter(([name]) => !name.startsWith("optimizer/"));
    const lead = perClass((at) => (outputs.includes(at) ? Number(all[at] === best) - 1 / outputs.length : 0));
    const copies = Array.from({ length: NOISY_COPIES }, () => input.map((value) => value + within(0.12)));
    const feeds = { ...Object.fromEntries(weights), input: stacked(copies), logits_grad: copies.map(() => lead) };
    const sums = new Float32Array(SIDE * SIDE);
    for (const [at, slope] of itemsOf((await this.#explainer.predict(feeds)).input_grad).entries()) {
      sums[at % sums.length] = (sums[at % sums.length] ?? 0) + Math.abs(slope);
    }
    const highest = Math.max(...sums) || 1;
    return { chances: odds.map((each) => each / total), input, saliency: sums.map((sum) => sum / highest) };
  }

  state(): Promise<Uint8Array> {
    return this.#trainer.saveState();
  }

  async model(outputs: Outputs): Promise<Uint8Array<ArrayBuffer>> {
    return shipped(await this.#trainer.inferenceModel(), outputs, this.#crop);
  }

  async #prepared(image: ImageData): Promise<Float32Array> {
    if (!this.#cropper) return toPlanes(toPicture(toCanvas(image), LARGE));
    const input = { data: toPlanes(image), dims: [1, 3, image.height, image.width] };
    return itemsOf((await this.#cropper.predict({ input }))["crop/large"]);
  }
}

expose(new Learner());
