/** Standard operators that our kernels compute too, such as those that the recipe applies to every weight. */

import { TensorProto_DataType as Type } from "onnx-buf";
import { sizeOf } from "../tensors.js";
import { type Call, covers, type Rule } from "./call.js";
import { type Held, MOST_AXES, reshaped, shared } from "./memory.js";

const PORTS = 8;

/** One step of the operator Elementwise on X, which has the result's shape, and perhaps on a second operand. */
function elementwise(call: Call, step: string, operands: number[], x: Held, other: Held, spare: number, sums = 0) {
  // It takes no scalars, and does not look at the ports that it does not read.
  const [first, second] = [x, other].map((held) => (held.dims.length ? held : reshaped(held, [1]))) as [Held, Held];
  const settings = { steps: step, operands, results: [PORTS], sums, axes: sums ? [0] : [] };
  const y = call.through("Elementwise", `${operands}`, settings, [first, ...Array(PORTS - 1).fill(second)], spare);
  return y && reshaped(y, x.dims);
}

const isPlain = ({ type, dims }: Held) => type === Type.FLOAT && dims.length <= MOST_AXES;

function unary(call: Call, x: Held) {
  return isPlain(x) ? elementwise(call, call.node.opType, [0], x, x, call.spare) : undefined;
}

function binary(call: Call, a: Held, b?: Held) {
  if (!b || !isPlain(a) || !isPlain(b)) return undefined;
  const { opType, output } = call.node;
  const isSwapped = !covers(a, b) || (call.spare === 0b10 && covers(b, a));
  const [x, other] = isSwapped ? [b, a] : [a, b];
  if (!covers(x, other)) return undefined;
  // In most steps the recipe neither clips nor accumulates. Adding 0 would turn -0 into 0, which it does not need.
  const neutral = opType === "Mul" ? 1 : opType === "Add" && output[0]?.startsWith("recipe/") ? 0 : undefined;
  if (sizeOf(other.dims) === 1 && call.memory.items(other)[0] === neutral) return shared(x);
  return elementwise(call, opType, isSwapped ? [1, 0] : [0, 1], x, other, (call.spare >> Number(isSwapped)) & 1);
}

/** A reduction over all axes. */
function total(step: string, operands: number[]): Rule {
  const run = (call: Call, x: Held, axes?: Held) => {
    const flat = reshaped(x, [sizeOf(x.dims)]);
    if (axes || !isPlain(flat) || !flat.dims[0]) return undefined;
    const y = elementwise(call, step, operands, flat, flat, 0, 1);
    return y && reshaped(y, call.integer("keepdims", 1) ? x.dims.map(() => 1) : []);
  };
  return [["keepdims"], run];
}

function cast(call: Call, x: Held) {
  const to = call.integer("to", 0);
  if (x.type === to) return shared(x);
  if (x.type === Type.FLOAT && to === Type.BFLOAT16) return call.through("Narrow", "", {}, [x]);
  const isWidened = x.type === Type.BFLOAT16 && to === Type.FLOAT;
  return isWidened ? call.through("Widen", "", {}, [x, { ...x, type: Type.FLOAT, dims: [0] }]) : undefined;
}

export const ARITHMETIC: Record<string, Rule> = {
  Abs: [[], unary],
  Neg: [[], unary],
  Sqrt: [[], unary],
  Add: [[], binary],
  Sub: [[], binary],
  Mul: [[], binary],
  Div: [[], binary],
  ReduceL1: total("Abs", [0]),
  ReduceSum: total("Identity", [0]),
  ReduceSumSquare: total("Mul", [0, 0]),
  Cast: [["to", "saturate"], cast],
};
