/** Checks labels and targets, since a graph's nodes cannot say what is wrong with one. */

import { type Columns, entriesOf } from "./data.js";
import { DataError, listed, show } from "./errors.js";
import type { Model } from "./graph.js";
import { jsonMetadata } from "./model-file.js";
import { numbers, type Objective } from "./objective.js";
import type { Data, TensorLike } from "./types.js";

/** A classifier's own names for its classes. The graph takes integers as they are, and strings by their places. */
interface ClassLabels {
  name: string;
  classes: (number | string)[];
  ignored: number;
}

interface CtcLabels {
  name: string;
  ignored: number;
  classes: number | null;
  /** A number, or the name and axis of the input that has the same size. */
  time: number | [string, number] | null;
  /** The optional input that tells how many frames of each row count. */
  lengths?: string | null;
}

const notesOf = <T>(step: Model, key: string) => jsonMetadata(step, key, (notes: T[]) => [...notes]) ?? [];

const misfit = (name: string, item: unknown, rule: string) =>
  new DataError(`${show(name)} holds ${show(item)}; ${rule}`);
const classesOf = ({ classes }: ClassLabels) => `the model's classes are ${listed(classes, 20)}`;
const range = (least: number, end: number) => (end < Infinity ? `from ${least} to ${end - 1}` : `of at least ${least}`);

/** Turns the names of classes into their places. */
export function encodeLabels(step: Model, data: Data): Data {
  const entries = new Map(entriesOf(data));
  for (const note of notesOf<ClassLabels>(step, "class_labels")) {
    const encode = (given: unknown): unknown => {
      if (Array.isArray(given)) return given.map(encode);
      if (given instanceof Object && "data" in given && "dims" in given) {
        return { data: encode(given.data), dims: given.dims };
      }
      if (typeof given !== "string") return given;
      if (!note.classes.includes(given)) throw misfit(note.name, given, classesOf(note));
      return note.classes.indexOf(given);
    };
    if (entries.has(note.name)) entries.set(note.name, encode(entries.get(note.name)) as TensorLike);
  }
  return entries;
}

/** The graph itself would take -1 for the last class, and a GPU takes any label at all. */
export function checkLabels(step: Model, labels: Objective["labels"], data: Columns): void {
  for (const { name, classes, ignored } of labels) {
    const others = Number.isNaN(ignored) ? "" : `, or ${ignored} to ignore one`;
    const rule = `the graph expects labels ${range(0, classes)}${others}`;
    checkItems(data, name, rule, (label) => label !== ignored && (label < 0 || label >= classes));
  }
  for (const note of notesOf<CtcLabels>(step, "ctc")) checkCtcLabels(note, data);
  for (const note of notesOf<ClassLabels>(step, "class_labels")) {
    if (typeof note.classes[0] === "string") continue;
    checkItems(data, note.name, classesOf(note), (label) => label !== note.ignored && !note.classes.includes(label));
  }
  for (const { name } of notesOf<{ name: string }>(step, "probabilities")) {
    checkItems(data, name, "bce expects numbers from 0 to 1", (target) => target < 0 || target > 1);
  }
}

function checkCtcLabels({ name, ignored, classes, time, lengths }: CtcLabels, data: Columns): void {
  const [end, [rows = 0, width = 0] = []] = [classes ?? Infinity, data.get(name)?.dims];
  const rule = `the graph expects labels ${range(1, end)}, and ${ignored} as padding`;
  const labels = checkItems(data, name, rule, (label) => label !== ignored && (label < 1 || label >= end)) ?? [];
  const given = (Array.isArray(time) ? data.get(time[0])?.dims[time[1]] : time) ?? Infinity;
  const meaning = `it counts the frames of the net's result${given < Infinity ? `, from 0 to ${given}` : ""}`;
  const frames = checkItems(data, lengths ?? "", meaning, (count) => count < 0 || count > given);
  if (frames && frames.length !== rows) {
    throw new DataError(`${show(lengths)} has ${frames.length} lengths for ${rows} rows of ${show(name)}`);
  }
  for (let row = 0; row < rows; row++) {
    const line = labels.slice(row * width, (row + 1) * width).filter((label) => label !== ignored);
    // Two equal labels need a blank between them.
    const needed = line.length + line.filter((label, at) => label === line[at - 1]).length;
    const [steps, giver] = [frames?.[row] ?? given, frames ? show(lengths) : "the net"];
    if (needed > steps) {
      throw new DataError(`row ${row} of ${show(name)} needs ${needed} steps of time, and ${giver} gives ${steps}`);
    }
  }
}

/** Returns the items, if the data has that input. */
function checkItems(data: Columns, name: string, rule: string, isWrong: (item: number) => boolean) {
  const column = data.get(name);
  const items = column && numbers(column.data);
  const wrong = items?.find(isWrong);
  if (wrong !== undefined) throw misfit(name, wrong, rule);
  return items;
}
