/** Runs a model that does not train. */

import { BatchAxes } from "./batch-axes.js";
import { DataFormat, entriesOf, fitted } from "./data.js";
import { UsageError } from "./errors.js";
import { dataInputs, type Model, slotOf } from "./graph.js";
import { readModel } from "./model-file.js";
import { checkOptions } from "./options.js";
import { checkEngine } from "./roles.js";
import { inTurn, Runtime } from "./session.js";
import type { Data, OpenOptions, Source, Tensor } from "./types.js";

/** Runs an inference model, or a gradient graph such as one for saliency maps. */
export class Predictor {
  readonly #runtime: Runtime;
  readonly #model: Model;

  static async create(model: Source, options: OpenOptions = {}): Promise<Predictor> {
    checkOptions(options, ["backend", "externalData"]);
    return new Predictor(
      await readModel(model, options.externalData),
      await Runtime.load("predictor", options.backend),
    );
  }

  private constructor(model: Model, runtime: Runtime) {
    if (!(runtime instanceof Runtime)) throw new UsageError("a Predictor comes from `await Predictor.create(model)`");
    checkEngine(model, runtime.backend);
    [this.#model, this.#runtime] = [model, runtime];
  }

  /** The model's outputs, by name. An input that has a default, as a gradient graph's weights do, may be given too. */
  async predict(batch: Data): Promise<Record<string, Tensor>> {
    const { graph } = this.#model;
    const [given, required] = [entriesOf(batch), dataInputs(graph)];
    const stored = graph.input.filter((value) => given.has(value.name) && !required.includes(value)).map(slotOf);
    const names = stored.map(({ name }) => name);
    const slots = required.map(slotOf);
    const layout = new DataFormat(slots, new BatchAxes(slots, graph));
    const tensors = layout.take(layout.check(given, false, names));
    for (const slot of stored) tensors.set(slot.name, fitted(slot, given.get(slot.name) ?? []));
    return this.#runtime.inTurn(async () => {
      const session = await this.#runtime.session(JSON.stringify(names), () => this.#model, names);
      return Object.fromEntries(await session.compute(tensors));
    });
  }

  release(): Promise<void> {
    return inTurn(() => this.#runtime.release());
  }
}
