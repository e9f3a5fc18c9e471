/** Finds the axis along which each data input holds its samples. Python follows the axes through all nodes. */

import type { GraphProto } from "onnx-buf";
import { show } from "./errors.js";
import { attribute, type Dim, producers, type Slot } from "./graph.js";

const RECURRENT = ["GRU", "LSTM", "RNN"];
const KEEPING_AXES = [
  "Add",
  "Cast",
  "Div",
  "Dropout",
  "Identity",
  "LayerNormalization",
  "MatMul",
  "Mul",
  "Relu",
  "Sub",
];
const TIME = /^(seq(uence)?|time|frames?|src|tgt|[st])(_?(len|length|steps?))?$/i;

const isAnswer = (name: string) => /(^|_)(labels|target)$/.test(name);
const isSymbol = (dim: Dim | undefined) => typeof dim === "string" && dim !== "?";
const saysBatch = (dim: Dim | undefined) => typeof dim === "string" && /batch/i.test(dim);

export class BatchAxes {
  readonly fixedSize: number | undefined;
  /** Of the inputs that have one, the first of which tells the number of samples. */
  readonly axes = new Map<string, number>();
  /** Other axes that may be the batch's too, if the data has as many items along them. */
  readonly #doubtful: [string, number][] = [];

  /** An input that may be a sequence of a fixed length, with the batch on its next axis. */
  readonly #sequence: string | undefined;

  /** `slots` are all the data inputs of the `net`. */
  constructor(slots: Slot[], net?: GraphProto) {
    const arrays = slots.flatMap(({ name, dims = ["?"] }) => (dims.length ? [{ name, dims }] : []));
    const answers = arrays.filter(({ name }) => isAnswer(name));
    const isAnswered = (dim: Dim | undefined) => isSymbol(dim) && answers.some(({ dims }) => dims.includes(dim as Dim));
    const lead = arrays.find(({ name, dims }) => !isAnswer(name) && dims.some(isAnswered)) ?? arrays[0];
    if (!lead) return;
    const [first, second] = lead.dims;
    const isTimeMajor =
      (net && timeMajorInputs(net).has(lead.name)) ||
      (isAnswered(second) && first !== 1 && !answers.some(({ dims }) => dims[0] === first)) ||
      (isSymbol(second) && (saysBatch(second) || TIME.test(String(first)))) ||
      (typeof first === "number" && first > 1 && /^(n|b|bs)$/i.test(String(second)) && isAnswered(second));
    const leadAxis = isTimeMajor && !saysBatch(first) ? 1 : 0;
    const batch = lead.dims[leadAxis];
    const sizes = [batch, ...(leadAxis ? [] : answers.map(({ dims }) => dims[0]))];
    this.fixedSize = sizes.find((size) => typeof size === "number");
    this.axes.set(lead.name, leadAxis);
    const isAlike = answers.some(({ dims }) => dims[0] === first && typeof dims[1] === "string");
    if (!leadAxis && typeof first === "number" && typeof second === "string" && isAlike) this.#sequence = lead.name;
    const others = lead.dims.filter((dim) => isSymbol(dim) && dim !== batch);
    for (const { name, dims } of arrays.filter((each) => each !== lead)) {
      const places = (test: (dim: Dim) => boolean) => [...dims.keys()].filter((axis) => test(dims[axis] as Dim));
      const tied = isSymbol(batch) ? places((dim) => dim === batch) : [];
      const loose = places((dim) => (typeof dim === "number" ? dim === this.fixedSize : !others.includes(dim)));
      const usual = [leadAxis, 0].find((axis) => loose.includes(axis));
      const axis = tied[0] ?? usual;
      if (axis !== undefined) this.axes.set(name, axis);
      const rest = axis === undefined ? loose : tied.slice(1);
      this.#doubtful.push(...rest.map((each): [string, number] => [name, each]));
    }
  }

  /** Why data of these shapes, with `count` samples, cannot be cut or shuffled, if so. */
  doubt(columns: Map<string, { dims: number[] }>, count: number): string | undefined {
    const found = this.#doubtful.find(([name, axis]) => columns.get(name)?.dims[axis] === count);
    const [name, axis] = found ?? (count === this.fixedSize ? [this.#sequence, 1] : []);
    return name && count > 1
      ? `the graph does not show whether axis ${axis} of ${show(name)} is the batch's`
      : undefined;
  }
}

/** The inputs whose first axis reaches a recurrent layer as its time. */
function timeMajorInputs(net: GraphProto): Set<string> {
  const makers = producers(net);
  const source = (name = ""): string => {
    const node = makers.get(name);
    if (node?.opType === "Gather") return source(node.input[1]);
    return node && KEEPING_AXES.includes(node.opType) ? source(node.input[0]) : name;
  };
  const layers = net.node.filter((node) => RECURRENT.includes(node.opType) && !attribute(node, "layout")?.i);
  return new Set(layers.map((node) => source(node.input[0])));
}
