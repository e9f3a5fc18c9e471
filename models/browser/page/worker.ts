/** All the arithmetic, on a thread of its own, so that the page never waits for it. */

import { expose } from "comlink";
import { type Backend, Predictor, type Tensor, Trainer } from "onnx-poolgrad";
import saliencyGraph from "../saliency.onnx?url";
import stepGraph from "../step.onnx?url";
import { MOST_CLASSES, randomView, SIDE, STEPS, stacked, toInput, within } from "./net.js";
import { shipped } from "./shipping.js";

const BATCH = 16;
const PEAK_RATE = 0.008;
const WARM_UP = 20;
const NOISY_COPIES = 16;
// The net has an output for every class that there may be. This bias silences the spare ones.
const SILENT = -1e4;

export interface Explanation {
  chances: number[];
  /** For each cell of the input, from 0 to 1. */
  saliency: Float32Array;
}

const perClass = (value: (index: number) => number) => Array.from({ length: MOST_CLASSES }, (_, index) => value(index));
const itemsOf = (tensor: Tensor | undefined) => tensor?.data as Float32Array;

export class Learner {
  #trainer: Trainer | undefined;
  #explainer: Predictor | undefined;
  #classes = 0;

  /** Goes on from a checkpoint, or else starts afresh. */
  async open(backend: Backend, classes: number, checkpoint?: Uint8Array): Promise<void> {
    const trainer = await Trainer.create(checkpoint ?? stepGraph, { backend });
    await trainer.loadState(checkpoint ? {} : { head_bias: perClass((index) => (index < classes ? 0 : SILENT)) });
    const old = [this.#trainer, this.#explainer];
    [this.#trainer, this.#explainer, this.#classes] = [
      trainer,
      await Predictor.create(saliencyGraph, { backend }),
      classes,
    ];
    for (const part of old) await part?.release();
  }

  /** `report` hears each loss, and stops training by answering true. */
  async train(images: ImageData[][], report: (loss: number) => boolean | Promise<boolean>): Promise<void> {
    for (let step = 0; step < STEPS; step++) {
      // The classes take turns, however many pictures each has.
      const labels = Array.from({ length: BATCH }, (_, at) => (step * BATCH + at) % images.length);
      const pick = (from: ImageData[] = []) => from[Math.floor(Math.random() * from.length)] as ImageData;
      const input = stacked(labels.map((label) => toInput(pick(images[label]), randomView())));
      const learningRate = PEAK_RATE * Math.min((step + 1) / WARM_UP, 1 - step / STEPS);
      if (await report(await this.#net.step({ input, labels }, { learningRate }))) return;
    }
  }

  /** The map is SmoothGrad's: the size of the winning logit's gradient, averaged over noisy copies. */
  async explain(image: ImageData): Promise<Explanation> {
    const [input, classes] = [toInput(image), this.#classes];
    const logits = [...itemsOf((await this.#net.predict({ input })).logits)].slice(0, classes);
    const best = Math.max(...logits);
    const odds = logits.map((logit) => Math.exp(logit - best));
    const total = odds.reduce((sum, each) => sum + each);

    const weights = Object.entries(await this.#net.state()).filter(([name]) => !name.startsWith("optimizer/"));
    const lead = perClass((index) => (index < classes ? Number(index === logits.indexOf(best)) - 1 / classes : 0));
    const copies = Array.from({ length: NOISY_COPIES }, () => input.map((value) => value + within(0.12)));
    const feeds = { ...Object.fromEntries(weights), input: stacked(copies), logits_grad: copies.map(() => lead) };
    const sums = new Float32Array(SIDE * SIDE);
    for (const [at, slope] of itemsOf((await this.#explainer?.predict(feeds))?.input_grad).entries()) {
      sums[at % sums.length] = (sums[at % sums.length] ?? 0) + Math.abs(slope);
    }
    const highest = Math.max(...sums) || 1;
    return { chances: odds.map((each) => each / total), saliency: sums.map((sum) => sum / highest) };
  }

  checkpoint(): Promise<Uint8Array> {
    return this.#net.stepGraph();
  }

  async model(names: string[]): Promise<Uint8Array<ArrayBuffer>> {
    return shipped(await this.#net.inferenceModel(), names);
  }

  get #net(): Trainer {
    if (!this.#trainer) throw new Error("the net is not loaded");
    return this.#trainer;
  }
}

expose(new Learner());
