/** How far training has come, and what comes next. It counts and draws exactly as the Python trainer does. */

import { type Annotated, jsonMetadata } from "./model-file.js";
import { Generator } from "./numpy-random.js";
import { checkedCount, checkOptions } from "./options.js";

/** With the state, this is all that resuming needs. The names are those in the file. */
export interface Position {
  seed: number;
  steps: number;
  epochs: number;
  /** Taken so far from the unfinished epoch. */
  samples: number;
  batch_size: number;
  /** How many samples the unfinished epoch has. */
  total: number;
  /** Python's checksums of the batches that an iterable has given. */
  first_digest: number;
  digest: number;
}

const OPTIONAL = { total: 0, first_digest: 0, digest: 0 };
const START: Position = { seed: 0, steps: 0, epochs: 0, samples: 0, batch_size: 0, ...OPTIONAL };
// These keep the random streams of one seed apart.
const [SHUFFLING, MASKS] = [1, 2];

export function readPosition(file: Annotated): Position {
  const stored = jsonMetadata(file, "position", (fields: Partial<Position>) => {
    checkOptions(fields, Object.keys(START));
    for (const [name, count] of Object.entries(fields)) checkedCount(name, count, 0);
    return fields;
  });
  return { ...START, ...stored };
}

/** The fields that a file holds. */
export function stated(position: Position): object {
  return Object.fromEntries(Object.entries(position).filter(([name, count]) => count || !(name in OPTIONAL)));
}

/** The seed of this step's masks and noise, for a graph that takes it as data. */
export function maskSeed({ seed, steps }: Position): number {
  return new Generator([seed, MASKS, steps, 0]).integer(2 ** 31 - 1);
}

export interface PlannedBatch {
  indices: number[];
  /** The counters after the batch. */
  reached: Partial<Position>;
}

/** What is left of the epoch. */
export function epochBatches(begun: Position, count: number, size: number, isFixed: boolean): PlannedBatch[] {
  const order = new Generator([begun.seed, SHUFFLING, begun.epochs]).permutation(count);
  const batches: PlannedBatch[] = [];
  // An epoch that began on other data starts again.
  const goesOn = begun.samples < count && [0, count].includes(begun.total) && !begun.digest;
  for (let start = goesOn ? begun.samples : 0; start < count; start += size) {
    const end = start + size;
    // A graph that takes only whole batches sees some of the epoch's first samples twice.
    const length = isFixed ? size : Math.min(size, count - start);
    const indices = Array.from({ length }, (_, at) => order[(start + at) % count] as number);
    const reached = end < count ? { samples: end, total: count } : { samples: 0, epochs: begun.epochs + 1 };
    batches.push({ indices, reached: { ...OPTIONAL, ...reached, batch_size: size } });
  }
  return batches;
}
