/** Checks the labels of a CTC loss, whose nodes cannot say what is wrong with them. */

import type { Columns } from "./data.js";
import { DataError, show } from "./errors.js";
import type { Model } from "./graph.js";
import { jsonMetadata } from "./model-file.js";

interface Note {
  name: string;
  ignored: number;
  classes: number | null;
  /** A number, or the name and axis of the input that has the same size. */
  time: number | [string, number] | null;
  /** The optional input that tells how many frames of each row count. */
  lengths?: string | null;
}

export function checkCtcLabels(step: Model, data: Columns): void {
  const noted = jsonMetadata(step, "ctc", (notes: Note[]) => [...notes]) ?? [];
  for (const { name, ignored, classes, time, lengths } of noted) {
    const [labels, [rows = 0, width = 0] = []] = [Array.from(data.get(name)?.data ?? [], Number), data.get(name)?.dims];
    const wrong = labels.find(
      (label) => label !== ignored && (label < 1 || label >= (classes ?? Number.POSITIVE_INFINITY)),
    );
    if (wrong !== undefined) {
      const range = classes ? `from 1 to ${classes - 1}` : "of at least 1";
      throw new DataError(`${show(name)} holds ${wrong}; the graph expects labels ${range}, and ${ignored} as padding`);
    }
    const given = (Array.isArray(time) ? data.get(time[0])?.dims[time[1]] : time) ?? Number.POSITIVE_INFINITY;
    const told = data.get(lengths ?? "");
    const frames = told && Array.from(told.data, Number);
    if (frames && frames.length !== rows) {
      throw new DataError(`${show(lengths)} has ${frames.length} lengths for ${rows} rows of ${show(name)}`);
    }
    const misfit = frames?.find((count) => count < 0 || count > given);
    if (misfit !== undefined) {
      const range = Number.isFinite(given) ? `, from 0 to ${given}` : "";
      throw new DataError(`${show(lengths)} holds ${misfit}; it counts the frames of the net's result${range}`);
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
}
