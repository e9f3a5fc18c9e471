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
}

export function checkCtcLabels(step: Model, data: Columns): void {
  for (const { name, ignored, classes, time } of jsonMetadata(step, "ctc", (notes: Note[]) => [...notes]) ?? []) {
    const [labels, [rows = 0, width = 0] = []] = [Array.from(data.get(name)?.data ?? [], Number), data.get(name)?.dims];
    const wrong = labels.find(
      (label) => label !== ignored && (label < 1 || label >= (classes ?? Number.POSITIVE_INFINITY)),
    );
    if (wrong !== undefined) {
      const range = classes ? `from 1 to ${classes - 1}` : "of at least 1";
      throw new DataError(`${show(name)} holds ${wrong}; the graph expects labels ${range}, and ${ignored} as padding`);
    }
    const given = (Array.isArray(time) ? data.get(time[0])?.dims[time[1]] : time) ?? Number.POSITIVE_INFINITY;
    for (let row = 0; row < rows; row++) {
      const line = labels.slice(row * width, (row + 1) * width).filter((label) => label !== ignored);
      // Two equal labels need a blank between them.
      const needed = line.length + line.filter((label, at) => label === line[at - 1]).length;
      if (needed > given) {
        throw new DataError(`row ${row} of ${show(name)} needs ${needed} steps of time, and the net gives ${given}`);
      }
    }
  }
}
