/** Checks values that are loaded into a state. */

import { entriesOf, fitted } from "./data.js";
import { DataError, listed, show } from "./errors.js";
import { allNodes, type Model, namesOf, type Slot } from "./graph.js";
import type { Roles } from "./roles.js";
import type { Tensors } from "./session.js";
import { isAllFinite } from "./tensors.js";
import type { Data, Tensor, TensorLike } from "./types.js";

/** Each of the values in the type of the state's tensor, and the float32 copy of a half weight. */
export function fittedState(values: Data, state: Slot[], variances: string[]): Tensors {
  const given = entriesOf(values, "the state");
  const slots = new Map(state.map((slot) => [slot.name, slot]));
  const unknown = [...given.keys()].filter((name) => !slots.has(name));
  if (unknown.length) {
    throw new DataError(`training changes no tensor called ${listed(unknown)}; it changes ${listed(slots.keys())}`);
  }
  const tensors: Tensors = new Map();
  for (const [name, value] of given) {
    const master = `optimizer/${name}/float32`;
    for (const slot of [slots.get(name), given.has(master) ? undefined : slots.get(master)]) {
      if (!slot) continue;
      const tensor = fitted(slot, value);
      if (!isAllFinite(tensor)) {
        throw new DataError(`${show(name)} holds NaN, infinity or a number too large for ${slot.type}`);
      }
      checkValues(name, value, tensor, variances.includes(name));
      tensors.set(slot.name, tensor);
    }
  }
  for (const [name, half] of tensors) {
    const master = tensors.get(`optimizer/${name}/float32`);
    if (master) tensors.set(`optimizer/${name}/float32`, withEdits(master, half));
  }
  return tensors;
}

/** Where a half weight is not its float32 copy's rounding it has been edited, and the next update must see that. */
function withEdits(master: Tensor, half: Tensor): Tensor {
  const [eps, least] = half.type === "float16" ? [2 ** -10, 2 ** -24] : [2 ** -7, 2 ** -133];
  const data = (half.data as Float32Array).map((given, at) => {
    const precise = master.data[at] as number;
    return Math.abs(precise - given) <= eps * Math.abs(given) + least ? precise : given;
  });
  return { ...master, data };
}

/** The names of a net's running variances. */
export function variancesOf({ graph }: Model, { trained }: Roles): string[] {
  const norms = allNodes(graph.node).filter((node) => node.opType === "BatchNormalization");
  const named = namesOf(graph.initializer).filter((name) => name.endsWith("running_var"));
  return [...norms.map((node) => node.input[4] ?? ""), ...named].filter((name) => !trained.includes(name));
}

/** Refuses what training cannot have given. */
function checkValues(name: string, given: TensorLike, tensor: Tensor, isVariance: boolean): void {
  const { data = given, type = "" } = given as Partial<Tensor>;
  const [kind, isMoment] = [`${type} ${(data as object).constructor.name}`, name.startsWith("optimizer/")];
  if (tensor.type.includes("float") && (isMoment ? /^u?int|int(8|16)|float16/i : /int8/i).test(kind)) {
    throw new DataError(`${show(name)} holds quantised or rounded numbers, expected ${tensor.type}`);
  }
  const isCorrection = name.startsWith("optimizer/bias_correction");
  if (!isVariance && !isCorrection && !(isMoment && name.endsWith("/exp_avg_sq"))) return;
  // A bias correction tends to 1, and rounding may take it a little further.
  const wrong = Array.from(tensor.data as Float32Array).find((item) => item < 0 || (isCorrection && item > 1.1));
  if (wrong !== undefined) {
    throw new DataError(`${show(name)} holds ${wrong}, expected ${isCorrection ? "0 to 1" : "no negative number"}`);
  }
}
