/** Scores the inference model on held-out data. */

import type { Columns, DataFormat } from "./data.js";
import { warn } from "./errors.js";
import { type Forward, forwardPart } from "./forward.js";
import { type Model, makeNode, typedValue, withGraph } from "./graph.js";
import { ignoredLabel, isClassLoss, labelWeight, numbers, type Objective, type Term } from "./objective.js";
import type { Runtime, Tensors, Values } from "./session.js";
import { convert, sizeOf, typeCode } from "./tensors.js";
import type { Tensor } from "./types.js";

export interface Scores {
  loss: number;
  /** The share of labels that the highest score names. null unless the loss is a cross-entropy. */
  accuracy: number | null;
}

type Totals = Map<Term | "loss" | "labels", number[]>;

const sizeName = (term: Term) => `${term.value}/size`;

/** Adds up each of the loss's reductions over all batches, and only then computes the loss from them. */
export class Evaluator {
  readonly #terms: Term[];

  constructor(
    private readonly runtime: Runtime,
    private readonly forward: Forward,
    private readonly objective: Objective,
    private readonly layout: DataFormat,
  ) {
    this.#terms = objective.terms() ?? [];
  }

  async evaluate(state: Values, data: Columns, size: number): Promise<Scores> {
    const count = this.layout.count(data);
    if (!this.#terms.length && count > size) {
      warn("the graph does not show how its loss combines samples, so this is the mean over the batches");
    }
    const session = await this.runtime.session("evaluate", () => this.#part(), state.keys());
    const totals: Totals = new Map();
    let results: Tensors = new Map();
    for (const [indices, factor] of this.#plan(count, size)) {
      results = await session.compute(this.layout.take(data, indices), state);
      for (const [key, parts] of this.#totals(results, indices.length)) {
        const sums = parts.map((part, at) => part * factor + (totals.get(key)?.[at] ?? 0));
        totals.set(key, sums);
      }
    }
    const [right = 0, counted = 0] = totals.get("labels")?.map(Math.round) ?? [];
    const loss = this.#terms.length ? await this.#loss(state, totals, results) : (totals.get("loss")?.[0] ?? 0) / count;
    return { loss, accuracy: counted ? right / counted : null };
  }

  /** The samples of each run, and how much it counts. */
  *#plan(count: number, size: number): Generator<[number[], number]> {
    for (let start = 0; start < count; start += size) {
      const length = Math.min(size, count - start);
      const spare = this.layout.fixedBatchSize ? size - length : 0;
      // Fills a fixed batch with copies of one sample, and takes away what they add.
      if (spare) yield [new Array(size).fill(0), -spare / size];
      yield [Array.from({ length: length + spare }, (_, at) => (at < length ? start + at : 0)), 1];
    }
  }

  #part(): Model {
    const { forward, objective } = this;
    const averaged = this.#terms.filter(({ node, isMean }) => isMean && !isClassLoss(node));
    const sizes = averaged.map((term) => makeNode("Size", term.node.input.slice(0, 1), sizeName(term)));
    const model = withGraph(forward.model, { node: [...forward.model.graph.node, ...sizes] });
    const terms = this.#terms.flatMap(({ node, value }) => [value, ...(isClassLoss(node) ? node.input.slice(1) : [])]);
    const wanted = [forward.loss, ...terms, ...averaged.map(sizeName), ...(objective.ranking ?? [])];
    return forwardPart({ ...forward, model }, wanted.filter(Boolean));
  }

  /** All that adds up over batches. A term has its divisor, and then its sums. */
  #totals(results: Tensors, samples: number): Totals {
    const of = (name: string | undefined) => results.get(name ?? "") as Tensor;
    const totals: Totals = new Map([["loss", [Number(of(this.forward.loss).data[0]) * samples]]]);
    for (const term of this.#terms) {
      const { node, value, isMean } = term;
      let divisor = 1;
      if (isMean && isClassLoss(node)) divisor = labelWeight(node, of(node.input[1]).data, of(node.input[2])?.data);
      else if (isMean) divisor = Number(of(sizeName(term)).data[0]);
      totals.set(term, [divisor, ...numbers(of(value).data).map((item) => (divisor ? item * divisor : 0))]);
    }
    const { classLoss, ranking: [scores, labels] = [] } = this.objective;
    if (classLoss) totals.set("labels", countRight(of(scores), numbers(of(labels).data), ignoredLabel(classLoss)));
    return totals;
  }

  /** `likes` are some batch's results, which tell each term's type and shape. */
  async #loss(state: Values, totals: Totals, likes: Tensors): Promise<number> {
    const values: Tensors = new Map();
    for (const term of this.#terms) {
      const [{ type, dims }, [divisor = 0, ...sums] = []] = [likes.get(term.value) as Tensor, totals.get(term)];
      const items = sums.map((sum) => (term.isMean ? sum / divisor : sum));
      values.set(term.value, { type, dims, data: convert(type, type.includes("int") ? items.map(Math.round) : items) });
    }
    const { loss } = this.forward;
    if (values.has(loss)) return Number(values.get(loss)?.data[0]);
    const given = [...values].map(([name, { type }]) => typedValue(name, typeCode(type)));
    const session = await this.runtime.session("loss", () => forwardPart(this.forward, [loss], given), state.keys());
    return Number((await session.compute(values, state)).get(loss)?.data[0]);
  }
}

/** How many labels the highest score names, and how many count. The classes lie along axis 1. */
function countRight(scores: Tensor, labels: number[], ignored: number): number[] {
  const [classes = 0, inner] = [scores.dims[1], sizeOf(scores.dims.slice(2))];
  let [right, counted] = [0, 0];
  labels.forEach((label, at) => {
    if (label === ignored) return;
    const start = Math.floor(at / inner) * classes * inner + (at % inner);
    const row = Array.from({ length: classes }, (_, each) => Number(scores.data[start + each * inner]));
    right += Number(row.indexOf(row.reduce((a, b) => Math.max(a, b))) === label);
    counted += 1;
  });
  return [right, counted];
}
