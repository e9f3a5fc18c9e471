/** Standard operators that only choose, view or copy items. Sending those to onnxruntime would cost more copies. */

import { TensorProto_DataType as Type } from "onnx-buf";
import { attribute } from "../graph.js";
import { sizeOf } from "../tensors.js";
import { type Call, covers, isSame, type Rule } from "./call.js";
import { type Held, itemBytes, MOST_AXES, shared } from "./memory.js";

/** NaN if it is out of range. */
const placeIn = (length: number, index: number) =>
  index < -length || index >= length ? Number.NaN : (index + length) % length;
const clamped = (length: number, index: number) => Math.max(0, Math.min(length, index < 0 ? index + length : index));
const sum = (numbers: number[]) => numbers.reduce((total, number) => total + number, 0);

function viewed(x: Held, dims: number[]): Held | undefined {
  return dims.every((size) => Number.isInteger(size) && size >= 0) && sizeOf(dims) === sizeOf(x.dims)
    ? shared(x, dims)
    : undefined;
}

/** Undefined unless all differ and are in range. */
function axesOf(call: Call, listed: Held, rank: number): number[] | undefined {
  const axes = call.integers(listed).map((axis) => placeIn(rank, axis));
  return axes.length && !axes.some(Number.isNaN) && new Set(axes).size === axes.length ? axes : undefined;
}

/** Copies `count` slices along the axis. Y has `slices` of them, whatever its shape. */
function copy(
  { memory }: Call,
  axis: number,
  x: Held,
  from: number,
  y: Held,
  to: number,
  count: number,
  slices: number,
) {
  const [outer, bytes] = [sizeOf(x.dims.slice(0, axis)), sizeOf(x.dims.slice(axis + 1)) * itemBytes(x.type)];
  const [source, target] = [x.block.address + from * bytes, y.block.address + to * bytes];
  memory.module._poolgrad_copy(target, slices * bytes, source, (x.dims[axis] as number) * bytes, outer, count * bytes);
}

function cut(call: Call, x: Held, axis: number, start: number, count: number): Held {
  if (count === x.dims[axis]) return shared(x);
  const y = call.memory.allocate(x.type, x.dims.with(axis, count));
  if (count) copy(call, axis, x, start, y, 0, count, count);
  return y;
}

function reshape(call: Call, x: Held, shape?: Held) {
  if (shape?.dims.length !== 1) return undefined;
  const keepsZeros = call.integer("allowzero", 0);
  const dims = call.integers(shape).map((size, axis) => (size || keepsZeros ? size : (x.dims[axis] ?? Number.NaN)));
  const open = dims.indexOf(-1);
  return viewed(x, open < 0 ? dims : dims.with(open, sizeOf(x.dims) / sizeOf(dims.with(open, 1))));
}

function squeeze(call: Call, x: Held, listed?: Held) {
  const axes = listed ? axesOf(call, listed, x.dims.length) : [...x.dims.keys()].filter((axis) => x.dims[axis] === 1);
  return axes?.every((axis) => x.dims[axis] === 1)
    ? shared(
        x,
        x.dims.filter((_, axis) => !axes.includes(axis)),
      )
    : undefined;
}

function unsqueeze(call: Call, x: Held, listed?: Held) {
  const axes = listed && axesOf(call, listed, x.dims.length + sizeOf(listed.dims));
  return (
    axes &&
    shared(
      x,
      axes.sort((a, b) => a - b).reduce((dims, axis) => dims.toSpliced(axis, 0, 1), x.dims),
    )
  );
}

function flatten(call: Call, x: Held) {
  const axis = call.integer("axis", 1);
  return Math.abs(axis) > x.dims.length
    ? undefined
    : shared(x, [sizeOf(x.dims.slice(0, axis)), sizeOf(x.dims.slice(axis))]);
}

function shape(call: Call, x: Held) {
  const sizes = x.dims.slice(call.integer("start", 0), call.integer("end", x.dims.length));
  return call.memory.upload(Type.INT64, [sizes.length], BigInt64Array.from(sizes, BigInt));
}

/** The recipe guards every tensor of the state with such a node. */
function where(call: Call, condition: Held, ...choices: Held[]) {
  if (sizeOf(condition.dims) !== 1) return undefined;
  const chosen = choices[call.memory.items(condition)[0] ? 0 : 1];
  return chosen && covers(chosen, condition, ...choices) ? shared(chosen) : undefined;
}

function concat(call: Call, ...parts: Held[]) {
  const { type, dims } = parts[0] as Held;
  const axis = placeIn(dims.length, call.integer("axis", 1));
  const fits = (part: Held) => part.type === type && isSame(part.dims, dims.with(axis, part.dims[axis] as number));
  if (Number.isNaN(axis) || !parts.every(fits)) return undefined;
  const total = sum(parts.map((part) => part.dims[axis] as number));
  const y = call.memory.allocate(type, dims.with(axis, total));
  let to = 0;
  for (const part of parts) {
    copy(call, axis, part, 0, y, to, part.dims[axis] as number, total);
    to += part.dims[axis] as number;
  }
  return y;
}

function split(call: Call, x: Held, given?: Held) {
  const [axis, { output }] = [placeIn(x.dims.length, call.integer("axis", 0)), call.node];
  const sizes = given ? call.integers(given) : output.map(() => (x.dims[axis] as number) / output.length);
  const isWhole = sizes.every((size) => Number.isInteger(size) && size >= 0) && sum(sizes) === x.dims[axis];
  if (!isWhole || sizes.length !== output.length) return undefined;
  return sizes.map((size, part) => cut(call, x, axis, sum(sizes.slice(0, part)), size));
}

function slice(call: Call, x: Held, ...bounds: Held[]) {
  const [starts = [], ends = [], axes = [0], steps = [1]] = bounds.map((list) => call.integers(list));
  const axis = placeIn(x.dims.length, axes[0] ?? 0);
  if (Number.isNaN(axis) || steps[0] !== 1 || [starts, ends, axes, steps].some(({ length }) => length !== 1))
    return undefined;
  const [start = 0, end = 0] = [...starts, ...ends].map((index) => clamped(x.dims[axis] as number, index));
  return cut(call, x, axis, start, Math.max(0, end - start));
}

function gather(call: Call, x: Held, indices?: Held) {
  const axis = placeIn(x.dims.length, call.integer("axis", 0));
  if (!indices || Number.isNaN(axis)) return undefined;
  const places = call.integers(indices).map((index) => placeIn(x.dims[axis] as number, index));
  if (places.some(Number.isNaN) || places.length !== sizeOf(indices.dims)) return undefined;
  const y = call.memory.allocate(x.type, [...x.dims.slice(0, axis), ...indices.dims, ...x.dims.slice(axis + 1)]);
  for (const [to, from] of places.entries()) copy(call, axis, x, from, y, to, 1, places.length);
  return y;
}

function transpose(call: Call, x: Held) {
  const perm = attribute(call.node, "perm")?.ints.map(Number) ?? [...x.dims.keys()].reverse();
  const fits = x.type === Type.FLOAT && perm.length === x.dims.length && perm.length > 0 && perm.length <= MOST_AXES;
  return fits ? call.through("Rearrange", `${perm}`, { perm }, [x]) : undefined;
}

export const MOVES: Record<string, Rule> = {
  Identity: [[], (_, x) => shared(x)],
  Reshape: [["allowzero"], reshape],
  Squeeze: [[], squeeze],
  Unsqueeze: [[], unsqueeze],
  Flatten: [["axis"], flatten],
  Shape: [["start", "end"], shape],
  Where: [[], where],
  Concat: [["axis"], concat],
  Split: [["axis", "num_outputs"], split],
  Slice: [[], slice],
  Gather: [["axis"], gather],
  Transpose: [["perm"], transpose],
};
