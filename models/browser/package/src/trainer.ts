/** Trains with a step graph. */

import { write } from "#platform";
import { BatchAxes } from "./batch-axes.js";
import { type Columns, DataFormat } from "./data.js";
import { DataError, DivergenceError, messageOf, show, UsageError } from "./errors.js";
import { Evaluator, type Scores } from "./evaluation.js";
import { type Forward, forwardOf, forwardPart, hasForward, inferenceModel, withResults } from "./forward.js";
import { type Model, namesOf, withGraph } from "./graph.js";
import { checkNotedInputs, encodeLabels } from "./loss-notes.js";
import { readModel, withMetadata, writeModel } from "./model-file.js";
import { Objective } from "./objective.js";
import { checkedCount, checkedNumber, checkOptions } from "./options.js";
import { epochBatches, type PlannedBatch, type Position, readPosition, stated } from "./position.js";
import { planned, type Recipe, type RecipeOptions, readRecipe, scheduledRate, withRecipe } from "./recipe.js";
import { checkEngine, findRoles, LEARNING_RATE, type Roles } from "./roles.js";
import { inTurn, Runtime, Session, type Tensors, toTensor, type Value } from "./session.js";
import { fittedState, History, variancesOf } from "./state.js";
import { nonFinite, Stepper } from "./stepping.js";
import { decodeTensor, encodeTensor, scalar } from "./tensors.js";
import type { Backend, Bytes, Data, OpenOptions, Source, Tensor } from "./types.js";

export interface TrainerOptions extends OpenOptions, RecipeOptions {
  /** By default the file's. */
  learningRate?: number;
  /** Governs shuffling and Dropout. By default the file's, which is 0 at first. */
  seed?: number;
}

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
  readonly #history: History;
  readonly #learningRate: number;
  readonly #recipe: Recipe;
  #stepper: Stepper | undefined;
  #evaluator: Evaluator | undefined;
  #predictor: Session | undefined;
  #recorded: Forward | undefined;
  #isFitting = false;
  #isReleased = false;

  static async create(step: Source, options: TrainerOptions = {}): Promise<Trainer> {
    checkOptions(options, [
      "backend",
      "externalData",
      "learningRate",
      "seed",
      "schedule",
      "warmup",
      "totalUpdates",
      "maxGradNorm",
    ]);
    const [model, runtime] = [await readModel(step, options.externalData), await Runtime.load(options.backend)];
    const trainer = new Trainer(runtime, model, options);
    trainer.#stepper = await inTurn(() => Stepper.open(runtime, model, trainer.#roles, trainer.#recipe.max_grad_norm));
    return trainer;
  }

  private constructor(runtime: Runtime, model: Model, options: TrainerOptions) {
    if (!(runtime instanceof Runtime)) throw new UsageError("a Trainer comes from `await Trainer.create(step)`");
    [this.#runtime, this.#model, this.#roles] = [runtime, model, findRoles(model)];
    checkEngine(model, runtime.backend);
    const { learningRate, seed } = options;
    const axes = new BatchAxes(this.#roles.data, (hasForward(model) ? this.#forward.model : model).graph);
    this.#layout = new DataFormat(this.#roles.data, axes, this.#roles.optional);
    this.#objective = hasForward(model)
      ? new Objective(this.#forward.model.graph, this.#forward.loss)
      : new Objective(model.graph, this.#roles.loss.name);
    const changing = new Set([...namesOf(this.#roles.state), LEARNING_RATE]);
    const stored = model.graph.initializer.filter(({ name }) => changing.has(name));
    const state = new Map(stored.map((tensor) => [tensor.name, runtime.toValue(decodeTensor(tensor))]));
    // As the file will store it, so that a schedule gives the same rates after resuming.
    this.#learningRate = Math.fround(
      checkedNumber("the learning rate", learningRate ?? state.get(LEARNING_RATE)?.data[0]),
    );
    state.delete(LEARNING_RATE);
    const position = readPosition(model);
    if (seed !== undefined) position.seed = checkedCount("the seed", seed, 0);
    const [recipe, tally] = readRecipe(model, options);
    [this.#recipe, this.#history] = [recipe, new History({ state, position, tally })];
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
    if (!this.#objective.hasLoss(tensors)) throw new DataError("the batch has no loss: none of its labels counts");
    return this.#inTurn(() => this.#advance(tensors, rate));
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
      await inTurn(async () => this.#history.moveTo(this.#history.now));
    }
  }

  /** The loss and accuracy of the inference model on the data, as if it were one batch. */
  async evaluate(data: Data, options: { batchSize?: number } = {}): Promise<Scores> {
    checkOptions(options, ["batchSize"]);
    const columns = this.#checked(data, true);
    return this.#inTurn(() => {
      const { state, position } = this.#history.now;
      const size = this.#layout.fixedBatchSize ?? this.#layout.batchSize(options.batchSize, position.batch_size);
      this.#evaluator ??= new Evaluator(this.#runtime, this.#forward, this.#objective, this.#layout);
      return this.#evaluator.evaluate(state, columns, size);
    });
  }

  /** The inference model's outputs, by name. Labels or targets in the batch are ignored. */
  async predict(batch: Data): Promise<Record<string, Tensor>> {
    const { inputs, outputs } = withResults(this.#forward);
    const layout = new DataFormat(
      this.#roles.data.filter(({ name }) => inputs.includes(name)),
      this.#layout.axes,
    );
    const tensors = layout.take(layout.check(batch, false, namesOf([...this.#roles.data, ...this.#roles.optional])));
    return this.#inTurn(async () => {
      const { state } = this.#history.now;
      this.#predictor ??= await Session.open(
        this.#runtime,
        forwardPart(this.#forward, [...outputs.values()]),
        state.keys(),
      );
      const results = await this.#predictor.compute(tensors, state);
      return Object.fromEntries([...outputs].map(([name, inner]) => [name, results.get(inner) as Tensor]));
    });
  }

  /** A copy of all that training changes: weights, statistics and the optimizer's moments. */
  state(): Promise<Record<string, Tensor>> {
    return this.#inTurn(async () => structuredClone(Object.fromEntries(await this.#download())));
  }

  /** Takes values for any of `state()`'s names. The rest stays, and so does all if one of them is wrong. */
  async loadState(values: Data): Promise<void> {
    const tensors = fittedState(
      values,
      this.#roles,
      variancesOf(hasForward(this.#model) ? this.#forward.model : this.#model),
    );
    return this.#inTurn(async () => {
      const state = new Map(this.#history.now.state);
      for (const [name, tensor] of tensors) state.set(name, this.#runtime.toValue(tensor));
      this.#history.moveTo({ ...this.#history.now, state });
    });
  }

  /** The checkpoint: the step graph with the present state as its defaults. Python's Trainer opens it too. */
  stepGraph(): Promise<Bytes> {
    return this.#inTurn(async () => writeModel(await this.#currentModel()));
  }

  /** The forward model with the present weights and statistics, for any ONNX runtime. */
  inferenceModel(): Promise<Bytes> {
    return this.#inTurn(async () => writeModel(inferenceModel(await this.#currentModel())));
  }

  /** Under Node, replaces a file by the step graph or the inference model, or else changes nothing. */
  async save(path: string | URL, options: { inference?: boolean } = {}): Promise<void> {
    checkOptions(options, ["inference"]);
    await write(path, await (options.inference ? this.inferenceModel() : this.stepGraph())).catch((cause) => {
      throw new UsageError(`cannot write ${show(String(path))}: ${messageOf(cause)}`, { cause });
    });
  }

  /** Frees the sessions and the GPU's buffers, which the garbage collector cannot. */
  release(): Promise<void> {
    return inTurn(async () => {
      if (this.#isReleased) return;
      this.#isReleased = true;
      this.#history.moveTo({ ...this.#history.now, state: new Map() });
      for (const part of [this.#stepper, this.#evaluator, this.#predictor]) await part?.release();
    });
  }

  get #forward(): Forward {
    this.#recorded ??= forwardOf(this.#model, this.backend);
    return this.#recorded;
  }

  #inTurn<T>(work: () => Promise<T>): Promise<T> {
    return inTurn(() => {
      if (this.#isReleased) throw new UsageError("the trainer has been released");
      return work();
    });
  }

  #checked(data: Data, isWholeSet: boolean): Columns {
    const columns = this.#layout.check(encodeLabels(this.#model, data), isWholeSet);
    this.#objective.checkLabels(columns);
    checkNotedInputs(this.#model, columns);
    return columns;
  }

  async #fit(data: Columns, epochs: number, wanted: number | undefined, onStep: (progress: Progress) => unknown) {
    const [count, losses] = [this.#layout.count(data), [] as number[]];
    while (losses.length < epochs) {
      const begun = await this.#inTurn(async () => this.#history.now.position);
      const size = this.#layout.batchSize(wanted, begun.batch_size);
      const left = epochBatches(begun, count, size, this.#layout.fixedBatchSize !== undefined);
      const batches = Math.max(left.length, Math.ceil(count / size));
      const lastStep = begun.steps + left.length + batches * (epochs - 1);
      if (!losses.length) await this.#inTurn(async () => this.#plan(lastStep));
      let [total, seen, batch] = [0, 0, batches - left.length];
      for (const next of left) {
        const loss = await this.#inTurn(() => this.#takeBatch(data, next));
        if (loss !== undefined) [total, seen] = [total + loss * next.indices.length, seen + next.indices.length];
        const progress = { epoch: begun.epochs + 1, batch: ++batch, batches, loss: total / seen };
        if ((await onStep(progress)) === true) return [...losses, progress.loss];
      }
      if (!seen && batches === left.length) throw new DataError("the data has no loss: none of its labels counts");
      losses.push(total / seen);
    }
    return losses;
  }

  #plan(lastStep: number): void {
    const { now } = this.#history;
    this.#history.now = { ...now, tally: planned(this.#recipe, now.tally, lastStep) };
  }

  async #takeBatch(data: Columns, { indices, reached }: PlannedBatch): Promise<number | undefined> {
    const [batch, now] = [this.#layout.take(data, indices), this.#history.now];
    if (!this.#objective.hasLoss(batch)) {
      this.#history.now = { ...now, position: { ...now.position, ...reached } };
      return undefined;
    }
    return this.#advance(batch, undefined, reached).catch((fault) => {
      // The data is sound, so the last step spoilt the weights.
      if (fault instanceof DivergenceError && !nonFinite(batch)) this.#history.rollBack();
      throw fault;
    });
  }

  async #advance(batch: Tensors, given?: number, reached?: Partial<Position>): Promise<number> {
    const { now } = this.#history;
    const rate = given ?? scheduledRate(this.#recipe, now.tally, this.#learningRate, now.position.steps);
    const [loss, next] = await (this.#stepper as Stepper).step(now, batch, rate);
    this.#history.moveTo({ ...next, position: { ...next.position, ...reached } }, reached && now);
    return loss;
  }

  async #download(): Promise<Tensors> {
    const tensors: Tensors = new Map();
    for (const { name, type } of this.#roles.state) {
      tensors.set(name, await toTensor(this.#history.now.state.get(name) as Value, type));
    }
    return tensors;
  }

  async #currentModel(): Promise<Model> {
    const values = (await this.#download()).set(LEARNING_RATE, scalar("float32", this.#learningRate));
    const initializer = this.#model.graph.initializer.map((stored) => {
      const value = values.get(stored.name);
      return value ? encodeTensor(stored, value) : stored;
    });
    const { position, tally } = this.#history.now;
    return withRecipe(
      withMetadata(withGraph(this.#model, { initializer }), "position", stated(position)),
      this.#recipe,
      tally,
    );
  }
}
