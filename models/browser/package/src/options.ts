/** Checks what callers pass, since plain JavaScript has no compiler to do it. */

import { listed, show, UsageError } from "./errors.js";

export function checkOptions(options: unknown, known: readonly string[]): void {
  if (typeof options !== "object" || options === null) {
    throw new UsageError(`the options are ${show(options)}, expected an object with any of ${listed(known)}`);
  }
  const unknown = Object.keys(options).find((key) => !known.includes(key));
  if (unknown !== undefined) throw new UsageError(`there is no option ${show(unknown)}, only ${listed(known)}`);
}

export function checkedCount(name: string, value: unknown, least: number, most = Number.MAX_SAFE_INTEGER): number {
  if (typeof value !== "number" || !Number.isSafeInteger(value) || value < least) {
    throw new UsageError(`${name} is ${show(value)}, expected an integer of at least ${least}`);
  }
  if (value > most) throw new UsageError(`${name} is ${value}, expected at most ${most}`);
  return value;
}

export function checkedNumber(name: string, value: unknown): number {
  if (typeof value !== "number" || !Number.isFinite(value) || value < 0) {
    throw new UsageError(`${name} is ${show(value)}, expected a finite number of at least 0`);
  }
  return value;
}
