/** Every error that this package throws on purpose. */
export class PoolGradError extends Error {
  override name = "PoolGradError";
}

/** The file is damaged, or holds something that cannot run here. */
export class ModelError extends PoolGradError {
  override name = "ModelError";
}

/** The data does not fit the graph. */
export class DataError extends PoolGradError {
  override name = "DataError";
}

/** An option or a call makes no sense. */
export class UsageError extends PoolGradError {
  override name = "UsageError";
}

/** A step's loss or result was not finite, so the step was not taken. */
export class DivergenceError extends PoolGradError {
  override name = "DivergenceError";
}

export function warn(message: string): void {
  console.warn(`onnx-poolgrad: ${message}`);
}

/** Shows a name or a value in a message, with any control characters escaped. */
export function show(value: unknown): string {
  return typeof value === "string" ? JSON.stringify(value) : String(value);
}

export function listed(names: Iterable<string | number>, most = 8): string {
  const all = [...names];
  return all.slice(0, most).map(show).join(", ") + (all.length > most ? ` and ${all.length - most} more` : "");
}

export function messageOf(fault: unknown): string {
  return fault instanceof Error ? fault.message : String(fault);
}
