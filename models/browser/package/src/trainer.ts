/** Trains with a step graph. */

import { write } from "#platform";
import { BatchAxes } from "./batch-axes.js";
import { type Columns, DataFormat } from "./data.js";
import { DataError, DivergenceError, messageOf, show, UsageError } from "./errors.js";
import { Evaluator, type Scores } from "./evaluation.js";
import { withRecipe } from "./format-1/splicing.js";
import { type Forward, forwardOf, forwardPart, hasForward, inferenceModel, withResults } from "./forward.js";
import { type Model, namesOf } from "./graph.js";
import { checkLabels, encodeLabels } from "./labels.js";
import { isSource, metadata, readBytes, readModel, writeModel } from "./model-file.js";
import { Objective } from "./objective.js";
import { checkedCount, checkedNumber, checkOptions } from "./options.js";
import { epochBatches, type PlannedBatch, type Position } from "./position.js";
import { planned, RECIPE_OPTIONS, type RecipeOptions, type Schedule, stepSettings } from "./recipe.js";
import { checkEngine, findRoles, hasRecipe, isClassCount, type Roles } from "./roles.js";
import { inTurn, Runtime, type Tensors } from "./session.js";
import { State } from "./state.js";
import { parseState, writeState } from "./state-file.js";
import { fittedState, variancesOf } from "./state-values.js";
import { nonFinite, openStepper, type Stepper } from "./stepping.js";
import type { Backend, Bytes, Data, OpenOptions, Source, Tensor } from "./types.js";

export interface TrainerOptions extends OpenOptions, RecipeOptions {}

/** Where `fit` stands after a step. Epochs count from 1, over all resumed runs. */
export interface Progress {
  epoch: number;
  batch: number;
  batches: number;
  /** The mean over the steps that this call has taken in this epoch. */
  loss: number;
}

export interface FitOptions {
  epochs?: number;
  batchSize?: number;
  /** Is awaited after each step, and stops training by returning true. */
  onStep?: (progress: Progress) => unknown;
}

/** Holds the state of a step graph, and moves it on a batch at a time. Calls take effect in the order they are made. */
export class Trainer {
  readonly #runtime: Runtime;
  readonly #model: Model;
  readonly #roles: Roles;
  readonly #layout: DataFormat;
  readonly #objective: Objective;
  readonly #state: State;
  readonly #schedule: Schedule | undefined;
  #stepper: Stepper | undefined;
  #recorded: Forward | undefined;
  #isFitting = false;

  static async create(step: Source, options: TrainerOptions = {}): Promise<Trainer> {
    checkOptions(options, ["backend", "externalData", ...RECIPE_OPTIONS]);
    const model = await readModel(step, options.externalData);
    const runtime = await Runtime.load("trainer", options.backend);
    const whole = hasRecipe(model) ? model : withRecipe(model);
    const trainer = new Trainer(runtime, model, whole, options);
    trainer.#stepper = await inTurn(() => openStepper(runtime, whole, trainer.#roles));
    return trainer;
  }

  private constructor(runtime: Runtime, model: Model, whole: Model, options: TrainerOptions) {
    if (!(runtime instanceof Runtime)) throw new UsageError("a Trainer comes from `await Trainer.create(step)`");
    [this.#runtime, this.#model, this.#roles, this.#schedule] = [runtime, model, findRoles(whole), options.schedule];
    checkEngine(model, runtime.backend);
    const { data, optional, loss } = this.#roles;
    this.#layout = new DataFormat(data, new BatchAxes(data, this.#net.graph), optional);
    const mixesSamples = metadata(model, "mixes_samples") !== undefined;
    this.#objective = new Objective(this.#net.graph, hasForward(model) ? this.#forward.loss : loss.name, mixesSamples);
    this.#state = new State(runtime, model, whole, this.#roles, { ...options });
  }

  get backend(): Backend {
    return this.#runtime.backend;
  }

  /** Takes one step and returns the loss before it. Throws, and keeps the state, if the result is not finite. */
  async step(batch: Data, options: { learningRate?: number } = {}): Promise<number> {
    checkOptions(options, ["learningRate"]);
    const { learningRate: rate } = options;
    if (rate !== undefined) checkedNumber("the learning rate", rate);
    const tensors = this.#layout.take(this.#checked(batch, false));
    return this.#runtime.inTurn(async () => {
      const { steps } = this.#state.now.position;
      const loss = await this.#advance(tensors, rate);
      // Among the steps of one update, such a batch keeps its place.
      if (steps !== this.#state.now.position.steps) return loss ?? Number.NaN;
      throw new DataError("the batch has no loss: none of its labels counts");
    });
  }

  /**
   * Goes through the shuffled data `epochs` times, and returns each epoch's mean loss. An epoch that was broken
   * off is finished first, and counts as one. If training diverges, the last state whose loss was finite is left.
   */
  async fit(data: Data, options: FitOptions = {}): Promise<number[]> {
    checkOptions(options, ["epochs", "batchSize", "onStep"]);
    const { epochs = 1, batchSize, onStep = () => false } = options;
    if (typeof onStep !== "function") throw new UsageError(`onStep is ${show(onStep)}, expected a function`);
    if (this.#isFitting) throw new UsageError("fit is running already; await it first");
    checkedCount("the number of epochs", epochs, 0);
    if (this.#layout.fixedBatchSize === 1 && this.#objective.classLoss?.input[2]) {
      throw new UsageError(
        "the graph's batch size is fixed at 1, where class weights cancel out; " +
          "train it in Python, or export a model whose batch size is open",
      );
    }
    const columns = this.#checked(data, true);
    this.#isFitting = true;
    try {
      return await this.#fit(columns, epochs, batchSize, onStep);
    } finally {
      this.#isFitting = false;
      await inTurn(async () => this.#state.moveTo(this.#state.now));
    }
  }

  /** The loss and accuracy of the inference model on the data, as if it were one batch. */
  async evaluate(data: Data, options: { batchSize?: number } = {}): Promise<Scores> {
    checkOptions(options, ["batchSize"]);
    const columns = this.#checked(data, true);
    const count = this.#layout.count(columns);
    if (this.#isContrastive && count !== (this.#layout.fixedBatchSize ?? count)) {
      throw new UsageError("the contrastive loss scores all pairs as one batch, whose size is fixed here; use Python");
    }
    return this.#runtime.inTurn(async () => {
      const [state, { position }] = [await this.#state.forInference(), this.#state.now];
      const wanted = this.#isContrastive ? count : options.batchSize;
      const size = this.#layout.fixedBatchSize ?? this.#layout.batchSize(wanted, position.batch_size);
      return new Evaluator(this.#runtime, this.#forward, this.#objective, this.#layout).evaluate(state, columns, size);
    });
  }

  /** The inference model's outputs, by name. Labels or targets in the batch are ignored. */
  async predict(batch: Data): Promise<Record<string, Tensor>> {
    const { inputs, outputs } = withResults(this.#forward);
    const layout = new DataFormat(
      this.#roles.data.filter(({ name }) => inputs.includes(name)),
      this.#layout.axes,
      this.#roles.optional.filter(({ name }) => inputs.includes(name)),
    );
    const tensors = layout.take(layout.check(batch, false, namesOf([...this.#roles.data, ...this.#roles.optional])));
    return this.#runtime.inTurn(async () => {
      const state = await this.#state.forInference();
      const part = () => forwardPart(this.#forward, [...outputs.values()]);
      const results = await (await this.#runtime.session("predict", part, state.keys())).compute(tensors, state);
      return Object.fromEntries([...outputs].map(([name, inner]) => [name, results.get(inner) as Tensor]));
    });
  }

  /** A copy of all that training changes: weights, statistics and the optimizer's moments. */
  state(): Promise<Record<string, Tensor>> {
    return this.#runtime.inTurn(async () =>
      structuredClone(Object.fromEntries(await this.#state.download(this.#roles.state))),
    );
  }

  /**
   * Takes values for any of `state()`'s names, or a file from `saveState` or from Python's `save_state`.
   * The rest stays, and so does all if one of them is wrong.
   */
  async loadState(values: Data | Source): Promise<void> {
    const variances = variancesOf(this.#net, this.#roles);
    if (!isSource(values)) {
      const tensors = fittedState(values, this.#roles.state, variances);
      return this.#runtime.inTurn(async () => this.#state.load(tensors));
    }
    const reading = readBytes(values);
    reading.catch(() => {}); // It may fail before its turn has come.
    return this.#runtime.inTurn(async () => this.#state.loadFile(parseState(await reading), variances));
  }

  /** The bytes of a safetensors file with `state()` and the counters. Under Node, a `path` gets them too. */
  async saveState(path?: string | URL): Promise<Bytes> {
    const bytes = await this.#runtime.inTurn(async () => writeState(await this.#state.file()));
    if (path !== undefined) await writeTo(path, bytes);
    return bytes;
  }

  /** The checkpoint: the step graph with the present state as its defaults. Python's Trainer opens it too. */
  stepGraph(): Promise<Bytes> {
    return this.#runtime.inTurn(async () => writeModel(await this.#state.stepGraph()));
  }

  /** The forward model with the present weights and statistics, for any ONNX runtime. */
  inferenceModel(): Promise<Bytes> {
    return this.#runtime.inTurn(async () => writeModel(inferenceModel(await this.#state.stepGraph())));
  }

  /** Under Node, replaces a file by the step graph or the inference model, or else changes nothing. */
  async save(path: string | URL, options: { inference?: boolean } = {}): Promise<void> {
    checkOptions(options, ["inference"]);
    await writeTo(path, await (options.inference ? this.inferenceModel() : this.stepGraph()));
  }

  /** Frees the sessions and the GPU's buffers, which the garbage collector cannot. */
  release(): Promise<void> {
    return inTurn(() => {
      this.#state.moveTo({ ...this.#state.now, state: new Map() });
      return this.#runtime.release();
    });
  }

  get #forward(): Forward {
    this.#recorded ??= forwardOf(this.#model, this.backend);
    return this.#recorded;
  }

  get #isContrastive(): boolean {
    return metadata(this.#model, "pairs") !== undefined;
  }

  get #net(): Model {
    return hasForward(this.#model) ? this.#forward.model : this.#model;
  }

  #checked(data: Data, isWholeSet: boolean): Columns {
    const columns = this.#layout.check(encodeLabels(this.#model, data), isWholeSet);
    checkLabels(this.#model, this.#objective.labels, columns);
    return columns;
  }

  async #fit(data: Columns, epochs: number, wanted: number | undefined, onStep: (progress: Progress) => unknown) {
    const [count, losses] = [this.#layout.count(data), [] as number[]];
    while (losses.length < epochs) {
      const begun = await this.#runtime.inTurn(async () => this.#state.now.position);
      const size = this.#layout.batchSize(wanted, begun.batch_size);
      if (this.#isContrastive && size === 1) {
        throw new UsageError("the contrastive loss needs batches of several pairs to learn from");
      }
      const left = epochBatches(begun, count, size, this.#layout.fixedBatchSize !== undefined);
      const batches = Math.max(left.length, Math.ceil(count / size));
      if (!losses.length) await this.#runtime.inTurn(async () => this.#plan(left.length + batches * (epochs - 1)));
      let [total, seen, batch] = [0, 0, batches - left.length];
      for (const next of left) {
        const loss = await this.#runtime.inTurn(() => this.#takeBatch(data, next));
        if (loss !== undefined) [total, seen] = [total + loss * next.indices.length, seen + next.indices.length];
        const progress = { epoch: begun.epochs + 1, batch: ++batch, batches, loss: total / seen };
        if ((await onStep(progress)) === true) return [...losses, progress.loss];
      }
      if (!seen && batches === left.length) throw new DataError("the data has no loss: none of its labels counts");
      losses.push(total / seen);
    }
    return losses;
  }

  #plan(batches: number): void {
    const { now } = this.#state;
    this.#state.now = { ...now, scalars: planned(now.scalars, batches) };
  }

  #takeBatch(data: Columns, { indices, reached }: PlannedBatch): Promise<number | undefined> {
    const batch = this.#layout.take(data, indices);
    return this.#advance(batch, undefined, reached).catch((fault) => {
      // The data is sound, so the last step spoilt the weights.
      if (fault instanceof DivergenceError && !nonFinite(batch))
        this.#state.moveTo(this.#state.before ?? this.#state.now);
      throw fault;
    });
  }

  /** The loss, unless no label counts. */
  async #advance(batch: Tensors, rate?: number, reached?: Partial<Position>): Promise<number | undefined> {
    const { now } = this.#state;
    if (this.#isContrastive && now.scalars["recipe/accumulate"] > 1) {
      throw new UsageError(
        "the contrastive loss sets each pair against the rest of its batch, so it cannot accumulate",
      );
    }
    if ([...now.state].some(([name, value]) => isClassCount(name) && !(value.data as Float32Array).some(Boolean))) {
      throw new UsageError("the classes are balanced, and only Python counts them; save the graph after fit(data, 0)");
    }
    const settings = stepSettings(now.scalars, this.#schedule, rate);
    // Only a graph with a recipe counts its labels itself.
    const isRun = hasRecipe(this.#model) || this.#objective.hasLoss(batch);
    const [loss, next] = isRun ? await (this.#stepper as Stepper)(now, batch, settings) : [undefined, now];
    const before = loss === undefined ? this.#state.before : reached && now;
    this.#state.moveTo({ ...next, position: { ...next.position, ...reached } }, before);
    return loss;
  }
}

async function writeTo(path: string | URL, bytes: Bytes): Promise<void> {
  await write(path, bytes).catch((cause) => {
    throw new UsageError(`cannot write ${show(String(path))}: ${messageOf(cause)}`, { cause });
  });
}
