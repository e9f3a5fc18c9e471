/** Checks data against a graph's inputs, and cuts it into batches. */

import type { BatchAxes } from "./batch-axes.js";
import { DataError, listed, show, UsageError, warn } from "./errors.js";
import type { Slot } from "./graph.js";
import { checkedCount } from "./options.js";
import type { Tensors } from "./session.js";
import { convert, fromHalf, isFloat, sizeOf } from "./tensors.js";
import type { Data, Item, Items, Tensor, TensorLike } from "./types.js";

/** Items that fit an input, still in the caller's array. */
export interface Column {
  dims: number[];
  data: ArrayLike<Item>;
}
export type Columns = Map<string, Column>;

const DEFAULT_BATCH_SIZE = 32;

const isList = (value: unknown): value is ArrayLike<unknown> =>
  Array.isArray(value) || (ArrayBuffer.isView(value) && "length" in value);

export function entriesOf(data: Data, what = "the data"): Map<string, TensorLike> {
  if (typeof data !== "object" || data === null || isList(data) || data instanceof Promise) {
    const kind = data instanceof Promise ? "a Promise" : isList(data) ? "an array" : show(data);
    throw new DataError(`${what} is ${kind}, expected an object with an array for each name`);
  }
  return data instanceof Map ? data : new Map(Object.entries(data));
}

/** One array as a tensor for `slot`, in items of its own. */
export function fitted(slot: Slot, given: TensorLike): Tensor {
  const { dims, data } = toColumn(slot, given);
  const items = convert(slot.type, data);
  return { type: slot.type, dims, data: items === data ? items.slice() : items };
}

/** The data that a graph takes. Each input is cut along its own batch axis, or else passed whole. */
export class DataFormat {
  readonly fixedBatchSize: number | undefined;
  readonly #batched: Map<string, number>;

  constructor(
    readonly slots: Slot[],
    readonly axes: BatchAxes,
    private readonly optional: Slot[] = [],
  ) {
    this.fixedBatchSize = axes.fixedSize;
    const own = [...axes.axes].filter(([name]) => slots.some((slot) => slot.name === name));
    this.#batched = new Map([...own, ...optional.map(({ name }): [string, number] => [name, 0])]);
  }

  /** One batch, or a whole set of any length. The `spare` names may be there too, and are left out. */
  check(data: Data, isWholeSet: boolean, spare: string[] = []): Columns {
    const given = entriesOf(data);
    const slots = this.#slotsFor(given);
    const names = slots.map(({ name }) => name);
    const missing = names.filter((name) => !given.has(name));
    const unknown = [...given.keys()].filter((name) => !names.includes(name) && !spare.includes(name));
    if (missing.length) {
      throw this.#misfit(`the data lacks ${listed(missing)}${unknown.length ? ` and has ${listed(unknown)}` : ""}`);
    }
    if (unknown.length && !isWholeSet) throw this.#misfit(`the batch also has ${listed(unknown)}`);
    if (unknown.length) warn(`the graph takes no data called ${listed(unknown)}, which is left out`);
    const columns: Columns = new Map();
    for (const slot of slots) {
      const freeAxis = isWholeSet ? this.#batched.get(slot.name) : undefined;
      columns.set(slot.name, toColumn(slot, given.get(slot.name) as TensorLike, freeAxis));
    }
    this.#checkLengths(columns, isWholeSet);
    if (!this.count(columns)) throw new DataError("the data holds no samples");
    const doubt = isWholeSet && this.axes.doubt(columns, this.count(columns));
    if (doubt) {
      throw new DataError(
        `the data cannot be cut into batches, as ${doubt}; give that axis one name in all the inputs`,
      );
    }
    return columns;
  }

  count(columns: Columns): number {
    const [first] = this.#batched;
    return first === undefined ? 1 : (columns.get(first[0])?.dims[first[1]] ?? 0);
  }

  /** The samples at `indices`, or all, in the graph's types and in items of their own. */
  take(columns: Columns, indices?: number[]): Tensors {
    return new Map(
      this.#slotsFor(columns).map((slot) => {
        const { name, type } = slot;
        const { dims, data } = columns.get(name) as Column;
        const axis = this.#batched.get(name);
        if (!indices || axis === undefined) return [name, fitted({ ...slot, dims }, { dims, data })];
        const taken = dims.map((size, at) => (at === axis ? indices.length : size));
        return [name, { type, dims: taken, data: rows(type, { dims, data }, axis, indices) }];
      }),
    );
  }

  batchSize(wanted: number | undefined, usual = 0): number {
    if (wanted !== undefined) checkedCount("the batch size", wanted, 1);
    const fixed = this.fixedBatchSize;
    const size = wanted ?? (usual || (fixed === 1 ? DEFAULT_BATCH_SIZE : fixed));
    if (fixed !== undefined && size !== fixed) {
      throw new UsageError(
        `the graph's batch size is fixed at ${fixed}, and only Python takes a step of ${size} samples in parts; ` +
          `pass batchSize: ${fixed}, or export a model whose batch size is open`,
      );
    }
    return fixed ?? wanted ?? (usual || DEFAULT_BATCH_SIZE);
  }

  #slotsFor(given: Map<string, unknown>): Slot[] {
    return [...this.slots, ...this.optional.filter(({ name }) => given.has(name))];
  }

  /** Within a batch, inputs whose first axes the graph does not tie may differ, as images and boxes. */
  #checkLengths(columns: Columns, isWholeSet: boolean): void {
    const lengths = this.#slotsFor(columns)
      .filter(({ name }) => this.#batched.has(name))
      .map(({ name, dims }) => {
        const axis = this.#batched.get(name) ?? 0;
        return { name, symbol: dims?.[axis] ?? "?", length: columns.get(name)?.dims[axis] };
      });
    const isAtOdds = lengths.some((one) =>
      lengths.some(
        (other) => one.length !== other.length && (isWholeSet || (one.symbol === other.symbol && one.symbol !== "?")),
      ),
    );
    if (isAtOdds) {
      const counts = lengths.map(({ name, length }) => `${length} in ${show(name)}`);
      throw this.#misfit(`the numbers of samples differ: ${counts.join(", ")}`);
    }
  }

  #misfit(fault: string): DataError {
    return new DataError(`${fault}; the graph expects ${this.slots.map(describe).join(", ")}`);
  }
}

function describe({ name, type, dims }: Slot): string {
  return `${show(name)}: ${type} ${dims ? `[${dims.join(", ")}]` : "of any shape"}`;
}

function rows(type: string, { dims, data }: Column, axis: number, indices: number[]): Items {
  const [blocks, length = 0, width] = [sizeOf(dims.slice(0, axis)), dims[axis], sizeOf(dims.slice(axis + 1))];
  const items = new Array<Item>(blocks * indices.length * width);
  let place = 0;
  for (let block = 0; block < blocks; block++) {
    for (const index of indices) {
      for (let at = 0; at < width; at++) items[place++] = data[(block * length + index) * width + at] as Item;
    }
  }
  return convert(type, items);
}

function toColumn(slot: Slot, given: TensorLike, freeAxis?: number): Column {
  const misfit = (fault: string) => new DataError(`${show(slot.name)} ${fault}; the graph expects ${describe(slot)}`);
  const wanted = slot.dims?.map((size, axis) => (axis === freeAxis ? "?" : size));
  const { data, dims: stated } = unpack(given, misfit);
  const dims = stated ?? (wanted ? shapeFor(data.length, wanted, misfit) : [data.length]);
  if (sizeOf(dims) !== data.length) throw misfit(`has ${data.length} items, and the shape [${dims.join(", ")}]`);
  const fits = (size: unknown, axis: number) => typeof size !== "number" || size === dims[axis];
  if (wanted && (wanted.length !== dims.length || !wanted.every(fits))) {
    throw misfit(`has the shape [${dims.join(", ")}]`);
  }
  const isRight = itemTest(slot.type);
  if (!(isFloat(slot.type) && ArrayBuffer.isView(data))) {
    for (let at = 0; at < data.length; at++) {
      if (!isRight(data[at])) throw misfit(`holds ${show(data[at])}, which is no ${slot.type}`);
    }
  }
  return { dims, data: data as ArrayLike<Item> };
}

/** The items, and their shape unless they came flat. */
function unpack(given: unknown, misfit: (fault: string) => Error): { data: ArrayLike<unknown>; dims?: number[] } {
  if (typeof given !== "object" || given === null) return { data: [given] };
  if (!isList(given)) {
    const { data, dims, type } = given as Partial<Tensor>;
    if (!isList(data) || !Array.isArray(dims) || !dims.every((size) => Number.isInteger(size) && size >= 0)) {
      throw misfit("is neither an array nor an object with data and dims");
    }
    // onnxruntime's own float16 tensors hold bits.
    return { data: type === "float16" && data instanceof Uint16Array ? fromHalf(type, data) : data, dims: [...dims] };
  }
  const dims = [given.length];
  let level = given;
  while (isList(level[0])) {
    const { length } = level[0];
    const lists = Array.from(level);
    if (!lists.every((list) => isList(list) && list.length === length)) throw misfit("has rows of different lengths");
    dims.push(length);
    level = lists.flatMap((list) => Array.from(list as ArrayLike<unknown>));
  }
  return dims.length > 1 ? { data: level, dims } : { data: level };
}

function shapeFor(length: number, wanted: (number | string)[], misfit: (fault: string) => Error): number[] {
  const fixed = wanted.filter((size) => typeof size === "number");
  const open = wanted.length - fixed.length;
  if (open > 1) throw misfit("is flat, which leaves its shape open; give it as { data, dims }");
  if (open ? length % sizeOf(fixed) : length !== sizeOf(fixed)) throw misfit(`has ${length} items`);
  return wanted.map((size) => (typeof size === "number" ? size : length / sizeOf(fixed)));
}

function itemTest(type: string): (item: unknown) => boolean {
  const isNumber = (item: unknown) => typeof item === "number" || typeof item === "bigint" || typeof item === "boolean";
  if (type === "string") return (item) => typeof item === "string";
  if (isFloat(type)) return isNumber;
  const count = 2 ** (type === "bool" ? 1 : Number(/\d+/.exec(type)));
  const least = type.startsWith("int") ? -count / 2 : 0;
  return (item) =>
    isNumber(item) && Number.isInteger(Number(item)) && (item as number) >= least && (item as number) < least + count;
}
