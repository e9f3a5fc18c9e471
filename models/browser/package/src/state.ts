/** All that training changes, and its way from and to files. */

import { fitted } from "./data.js";
import { DataError, listed } from "./errors.js";
import { checkNoAccumulation, formerScalars, withFormerRecipe } from "./format-1/metadata.js";
import { type Model, namesOf, type Slot, withGraph } from "./graph.js";
import { type Annotated, jsonMetadata, metadata, withMetadata } from "./model-file.js";
import { checkedCount } from "./options.js";
import { type Position, readPosition, stated } from "./position.js";
import {
  type Changes,
  checkedScalars,
  givenSettings,
  type RecipeOptions,
  type Scalars,
  withoutRatios,
} from "./recipe.js";
import { averageOf, hasRecipe, type Roles } from "./roles.js";
import { type Runtime, type Tensors, toTensor, type Value, type Values } from "./session.js";
import type { StateFile } from "./state-file.js";
import { checkMeaning, withMeaning, withNotes, withSplit } from "./state-meaning.js";
import { fittedState } from "./state-values.js";
import { decodeTensor, encodeTensor, isHalf, scalar } from "./tensors.js";
import type { Tensor } from "./types.js";

const SEEDS = 2 ** 31 - 1;

/** Replaced as a whole, so that no error leaves half a step. */
export interface Snapshot {
  /** With the accumulators. */
  state: Values;
  scalars: Scalars;
  position: Position;
}

export function scalarsIn(tensors: Tensors): Changes {
  const plain = ({ dims, data }: Tensor) => (dims.length ? Array.from(data as Float32Array) : Number(data[0]));
  return Object.fromEntries([...tensors].map(([name, tensor]) => [name, plain(tensor)]));
}

export function scalarTensors(scalars: Changes, roles: Roles): Tensors {
  return new Map(roles.scalars.map((slot) => [slot.name, fitted(slot, scalars[slot.name] as number)]));
}

/** Holds the present snapshot and one to fall back on, and frees the GPU's buffers that neither needs. */
export class State {
  now: Snapshot;
  /** Is known to give a finite loss. */
  before: Snapshot | undefined;

  /** `whole` is the file's `model` with a recipe, even if that has none. */
  constructor(
    private readonly runtime: Runtime,
    private model: Model,
    whole: Model,
    private readonly roles: Roles,
    private readonly options: RecipeOptions,
  ) {
    const stored = (slots: Slot[]): Tensors => {
      const names = new Set(namesOf(slots));
      return new Map(whole.graph.initializer.filter((x) => names.has(x.name)).map((x) => [x.name, decodeTensor(x)]));
    };
    const saved = { ...scalarsIn(stored(roles.scalars)), ...(hasRecipe(model) ? {} : formerScalars(model)) };
    this.now = {
      state: this.#uploaded(stored([...roles.state, ...roles.accumulators])),
      ...this.#resumed(model, saved),
    };
  }

  moveTo(now: Snapshot, before?: Snapshot): void {
    const valuesOf = (...snapshots: (Snapshot | undefined)[]) =>
      new Set(snapshots.flatMap((snapshot) => [...(snapshot?.state.values() ?? [])]));
    const kept = valuesOf(now, before);
    for (const value of valuesOf(this.now, this.before)) if (!kept.has(value)) value.dispose();
    [this.now, this.before] = [now, before];
  }

  async download(slots: Slot[]): Promise<Tensors> {
    const tensors: Tensors = new Map();
    for (const { name, type } of slots) tensors.set(name, await toTensor(this.now.state.get(name) as Value, type));
    return tensors;
  }

  /** The state, with any averages in the places of their weights. */
  async forInference(): Promise<Values> {
    const values = new Map(this.now.state);
    for (const { name, type } of this.roles.state) {
      const average = values.get(averageOf(name));
      if (average) values.set(name, isHalf(type) ? this.runtime.toValue(await toTensor(average, type)) : average);
    }
    return values;
  }

  /** The average of a weight that comes without one starts again. */
  load(tensors: Tensors, counters?: Omit<Snapshot, "state">): void {
    const loaded = new Map(tensors);
    for (const [name, tensor] of tensors) {
      const first = tensors.get(`optimizer/${name}/float32`) ?? tensor;
      if (this.now.state.has(averageOf(name)) && !tensors.has(averageOf(name))) loaded.set(averageOf(name), first);
    }
    this.moveTo({ ...this.now, ...counters, state: new Map([...this.now.state, ...this.#uploaded(loaded)]) });
  }

  /** A file without a position is not a trainer's, and holds only some tensors. */
  loadFile(file: StateFile, variances: string[]): void {
    checkMeaning(file, this.model, this.roles);
    if (metadata(file, "position") === undefined) {
      this.load(fittedState(file.tensors, this.roles.state, variances));
    } else {
      const saved = jsonMetadata(file, "scalars", checkedScalars) ?? formerScalars(file);
      const resumed = this.#resumed(file, { ...withoutRatios(this.now.scalars), ...saved });
      const slots = this.#savedSlots(resumed.scalars);
      const averages = this.roles.trained.map(averageOf);
      const lacking = namesOf(slots).filter((name) => !file.tensors.has(name) && !averages.includes(name));
      if (lacking.length) {
        throw new DataError(`the state lacks ${listed(lacking)}, so it is that of another step graph`);
      }
      this.load(new Map([...this.#emptyAccumulators(), ...fittedState(file.tensors, slots, variances)]), resumed);
      this.model = withSplit(this.model, file);
    }
    this.model = withNotes(this.model, file);
  }

  async file(): Promise<StateFile> {
    const { scalars, position } = this.now;
    const file = { tensors: await this.download(this.#savedSlots(scalars)), metadataProps: [] };
    const counted = withMetadata(withMetadata(file, "position", stated(position)), "scalars", scalars);
    return withMeaning(counted, this.model, this.roles);
  }

  /** The file's model, with the present values as its defaults. */
  async stepGraph(): Promise<Model> {
    const { position, scalars } = this.now;
    const state = await this.download(this.#savedSlots(scalars));
    const values = new Map([...this.#emptyAccumulators(), ...state, ...scalarTensors(scalars, this.roles)]);
    const initializer = this.model.graph.initializer.map((stored) => {
      const value = values.get(stored.name);
      return value ? encodeTensor(stored, value) : stored;
    });
    const model = withMetadata(withGraph(this.model, { initializer }), "position", stated(position));
    return hasRecipe(model) ? model : withFormerRecipe(model, scalars);
  }

  /** What was saved, except where the options say otherwise. */
  #resumed(file: Annotated, saved: Changes): Omit<Snapshot, "state"> {
    const position = readPosition(file);
    const seed = checkedCount("the seed", this.options.seed ?? position.seed, 0);
    const given = { ...saved, ...givenSettings(this.options), "recipe/seed": seed % SEEDS };
    const scalars = checkedScalars(scalarsIn(scalarTensors(given, this.roles))) as Scalars;
    if (!hasRecipe(this.model)) checkNoAccumulation(scalars);
    return { scalars, position: { ...position, seed, steps: scalars["recipe/steps"] } };
  }

  /** The accumulators count only between two updates. */
  #savedSlots(scalars: Scalars): Slot[] {
    return [...this.roles.state, ...(scalars["recipe/accumulated_share"] ? this.roles.accumulators : [])];
  }

  #emptyAccumulators(): Tensors {
    const zero = ({ type, dims = [] }: Slot) => ({ ...scalar(type, 0), dims: dims.map(() => 1) });
    return new Map(this.roles.accumulators.map((slot) => [slot.name, zero(slot)]));
  }

  #uploaded(tensors: Tensors): Values {
    return new Map([...tensors].map(([name, tensor]) => [name, this.runtime.toValue(tensor)]));
  }
}
