/** What a step graph notes of its losses' inputs, since its nodes cannot say what is wrong with one. */

import { checkCtcLabels } from "./ctc.js";
import { type Columns, entriesOf } from "./data.js";
import { DataError, show } from "./errors.js";
import type { Model } from "./graph.js";
import { jsonMetadata } from "./model-file.js";
import { numbers } from "./objective.js";
import type { Data, TensorLike } from "./types.js";

/** A classifier's own names for its classes. The graph takes integers as they are, and strings by their places. */
interface ClassLabels {
  name: string;
  classes: (number | string)[];
  ignored: number;
}

const notesOf = <T>(step: Model, key: string) => jsonMetadata(step, key, (notes: T[]) => [...notes]) ?? [];

function misfit({ name, classes }: ClassLabels, label: unknown): DataError {
  const some = classes.slice(0, 20).map(show).join(", ") + (classes.length > 20 ? " and more" : "");
  return new DataError(`${show(name)} holds ${show(label)}; the model's classes are ${some}`);
}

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
      if (!note.classes.includes(given)) throw misfit(note, given);
      return note.classes.indexOf(given);
    };
    if (entries.has(note.name)) entries.set(note.name, encode(entries.get(note.name)) as TensorLike);
  }
  return entries;
}

export function checkNotedInputs(step: Model, data: Columns): void {
  const itemsOf = (name: string) => numbers(data.get(name)?.data ?? []);
  checkCtcLabels(step, data);
  for (const note of notesOf<ClassLabels>(step, "class_labels")) {
    if (typeof note.classes[0] === "string") continue;
    const wrong = itemsOf(note.name).find((label) => label !== note.ignored && !note.classes.includes(label));
    if (wrong !== undefined) throw misfit(note, wrong);
  }
  for (const { name } of notesOf<{ name: string }>(step, "probabilities")) {
    const wrong = itemsOf(name).find((target) => target < 0 || target > 1);
    if (wrong !== undefined) throw new DataError(`${show(name)} holds ${wrong}; bce expects numbers from 0 to 1`);
  }
}
