/** The tensors that training changes. */

import { entriesOf, fitted } from "./data.js";
import { DataError, listed, show } from "./errors.js";
import type { Slot } from "./graph.js";
import type { Position } from "./position.js";
import type { Tally } from "./recipe.js";
import type { Tensors, Values } from "./session.js";
import { isAllFinite } from "./tensors.js";
import type { Data } from "./types.js";

/** Replaced as a whole, so that no error leaves half a step. */
export interface Snapshot {
  state: Values;
  position: Position;
  tally: Tally;
}

/** Holds the present snapshot and one to fall back on, and frees the GPU's buffers that neither needs. */
export class History {
  #before: Snapshot | undefined;

  constructor(public now: Snapshot) {}

  /** `before` is a snapshot that is known to give a finite loss. */
  moveTo(now: Snapshot, before?: Snapshot): void {
    const valuesOf = (...snapshots: (Snapshot | undefined)[]) =>
      new Set(snapshots.flatMap((snapshot) => [...(snapshot?.state.values() ?? [])]));
    const kept = valuesOf(now, before);
    for (const value of valuesOf(this.now, this.#before)) if (!kept.has(value)) value.dispose();
    [this.now, this.#before] = [now, before];
  }

  rollBack(): void {
    this.moveTo(this.#before ?? this.now);
  }
}

/** Each of the values in the type of the state's tensor, and the float32 copy of a half weight. */
export function fittedState(values: Data, state: Slot[]): Tensors {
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
      tensors.set(slot.name, tensor);
    }
  }
  return tensors;
}
