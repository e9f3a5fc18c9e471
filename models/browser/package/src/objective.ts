/** What the trainer must know of a graph's loss. */

import type { GraphProto, NodeProto } from "onnx-buf";
import type { Columns } from "./data.js";
import { attribute, constantOf, dataInputs, namesOf, operands, producers, slotOf, textAttribute } from "./graph.js";
import type { Item } from "./types.js";

const CLASS_LOSSES = ["SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"];
const SUMS = ["ReduceL1", "ReduceSum", "ReduceSumSquare", "Size"];
const KEEPING_VALUES = [
  "Cast",
  "Flatten",
  "GatherElements",
  "Identity",
  "Pad",
  "Reshape",
  "Slice",
  "Squeeze",
  "Transpose",
  "Unsqueeze",
];

/** A reduction over the batch. */
export interface Term {
  node: NodeProto;
  value: string;
  isMean: boolean;
}

export const isClassLoss = (node: NodeProto) => CLASS_LOSSES.includes(node.opType);

/** Compares with no label if the loss ignores none. */
export function ignoredLabel(node: NodeProto): number {
  return Number(attribute(node, "ignore_index")?.i ?? Number.NaN);
}

export class Objective {
  readonly #makers: Map<string, NodeProto>;
  /** The loss's node, if the loss is a cross-entropy and nothing more. */
  readonly classLoss: NodeProto | undefined;
  /** Its scores, before any smoothing, and its labels. */
  readonly ranking: [string, string] | undefined;
  readonly labels: { name: string; classes: number; ignored: number }[];

  constructor(
    private readonly graph: GraphProto,
    private readonly loss: string,
    private readonly mixesSamples: boolean,
  ) {
    this.#makers = producers(graph);
    const last = this.#makers.get(this.#source(loss));
    this.classLoss = last && isClassLoss(last) ? last : undefined;
    this.ranking = this.classLoss && [this.#unsmoothed(this.classLoss), this.classLoss.input[1] ?? ""];
    this.labels = graph.node.filter(isClassLoss).map((node) => {
      const classes = this.#classCount(this.#unsmoothed(node)) ?? Number.POSITIVE_INFINITY;
      return { name: this.#source(node.input[1] ?? ""), classes, ignored: ignoredLabel(node) };
    });
  }

  /** False for a batch whose cross-entropy would divide by 0. */
  hasLoss(batch: Columns): boolean {
    const [, name = "", weights] = this.classLoss?.input ?? [];
    const labels = batch.get(this.#source(name));
    if (!this.classLoss || !labels) return true;
    // The next-token loss pads each row, and drops its first label.
    const isShifted = this.#relays(name).some((node) => node.opType === "Pad");
    const judged = numbers(labels.data).filter((_, at) => !isShifted || at % (labels.dims[1] ?? 1));
    return labelWeight(this.classLoss, judged, constantOf(this.graph, weights)?.data) > 0;
  }

  /** With these summed or averaged over some batches, the rest of the graph gives the loss of all as one batch. */
  terms(): Term[] | undefined {
    if (this.mixesSamples) return undefined;
    const perSample = new Set(namesOf(dataInputs(this.graph)));
    const [reduced, mixed] = [new Map<string, NodeProto>(), new Set<string>()];
    for (const node of this.graph.node) {
      if (node.opType === "Shape") continue;
      const inputs = node.opType === "CastLike" ? node.input.slice(0, 1) : operands(node);
      const isMixed =
        this.#comparesSamples(node, perSample) || inputs.some((name) => mixed.has(name) || reduced.has(name));
      if (isMixed) for (const name of node.output) mixed.add(name);
      if (!inputs.some((name) => perSample.has(name))) continue;
      if (!isMixed && this.#reducesBatch(node)) reduced.set(node.output[0] ?? "", node);
      else for (const name of node.output) perSample.add(name);
    }
    const terms: Term[] = [];
    const pending = new Set([this.loss]);
    for (const value of pending) {
      const [node, maker] = [reduced.get(value), this.#makers.get(value)];
      if (perSample.has(value)) return undefined;
      if (!node) for (const name of maker ? operands(maker) : []) pending.add(name);
      else if (isClassLoss(node)) terms.push({ node, value, isMean: textAttribute(node, "reduction") !== "sum" });
      else if (node.opType === "ReduceMean") terms.push({ node, value, isMean: true });
      else if (SUMS.includes(node.opType)) terms.push({ node, value, isMean: false });
      else return undefined;
    }
    return terms;
  }

  #reducesBatch(node: NodeProto): boolean {
    if (isClassLoss(node)) return textAttribute(node, "reduction") !== "none";
    if (!node.opType.startsWith("Reduce") && node.opType !== "Size") return false;
    const axes = node.input[1] ? constantOf(this.graph, node.input[1])?.data : (attribute(node, "axes")?.ints ?? []);
    if (!axes) return false;
    return axes.length ? numbers(axes).includes(0) : !attribute(node, "noop_with_empty_axes")?.i;
  }

  #unsmoothed({ input: [scores = ""] }: NodeProto): string {
    const earlier = (name: string, opType: string) => {
      const node = this.#makers.get(name);
      return (node?.opType === opType && node.input[0]) || "";
    };
    return ["Add", "Mul", "LogSoftmax"].reduce(earlier, scores) || scores;
  }

  /** As a contrastive loss does, by a product with a transposed matrix of samples. */
  #comparesSamples(node: NodeProto, perSample: Set<string>): boolean {
    const [left = "", right = ""] = node.input;
    if (!perSample.has(left) || !perSample.has(right)) return false;
    const maker = this.#makers.get(right);
    const isFlipped = maker?.opType === "Transpose" && (attribute(maker, "perm")?.ints.join() ?? "1,0") === "1,0";
    return node.opType === "Gemm" || (node.opType === "MatMul" && isFlipped);
  }

  #classCount(scores: string): number | undefined {
    const declared = [...this.graph.output, ...this.graph.valueInfo].find(({ name }) => name === scores);
    const [size, maker] = [declared && slotOf(declared).dims?.[1], this.#makers.get(scores)];
    if (typeof size === "number") return size;
    if (maker?.opType === "Cast") return this.#classCount(maker.input[0] ?? "");
    const shape = maker?.opType === "Reshape" ? constantOf(this.graph, maker.input[1])?.data : undefined;
    return Number(shape?.[1]) > 0 ? Number(shape?.[1]) : undefined;
  }

  /** The nodes that only hand a value on, from the last to the first. */
  #relays(name: string): NodeProto[] {
    const node = this.#makers.get(name);
    const isGuard = node?.opType === "Mul" && this.#makers.get(node.input[1] ?? "")?.name.includes("_not_fit");
    const isMasked = node?.opType === "Where" && node.name.includes("labels_without_padding");
    return node && (isGuard || isMasked || KEEPING_VALUES.includes(node.opType))
      ? [node, ...this.#relays(relayed(node))]
      : [];
  }

  #source(name: string): string {
    const first = this.#relays(name).at(-1);
    return first ? relayed(first) : name;
  }
}

const relayed = (node: NodeProto) => node.input[node.opType === "Where" ? 1 : 0] ?? "";

export const numbers = (items: ArrayLike<Item>) => Array.from(items, Number);

/** What a mean cross-entropy divides by. */
export function labelWeight(node: NodeProto, labels: ArrayLike<Item>, weights?: ArrayLike<Item>): number {
  const ignored = ignoredLabel(node);
  return numbers(labels).reduce((total, label) => total + (label === ignored ? 0 : Number(weights?.[label] ?? 1)), 0);
}
