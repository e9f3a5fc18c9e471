export { DataError, DivergenceError, ModelError, PoolGradError, UsageError } from "./errors.js";
export type { Scores } from "./evaluation.js";
export { Predictor } from "./predictor.js";
export type { Schedule } from "./recipe.js";
export { type FitOptions, type Progress, Trainer, type TrainerOptions } from "./trainer.js";
export type { Backend, Data, OpenOptions, Source, Tensor, TensorLike } from "./types.js";
