/** What a saved state needs of its step graph, beyond the names and shapes of its tensors. */

import crc32 from "crc-32";
import type { GraphProto, TensorProto } from "onnx-buf";
import { DataError, listed, show } from "./errors.js";
import { forwardOf } from "./forward.js";
import { constantOf, type Model } from "./graph.js";
import { type Annotated, entryOf, jsonMetadata, withEntries, withMetadata } from "./model-file.js";
import type { Roles } from "./roles.js";
import { bytesOf, decodeTensor, HELD_TYPES, shortName, sizeOf, typeName } from "./tensors.js";

type Meaning = Record<"lora_alpha" | "optimizer" | "frozen", Record<string, unknown>>;

const CLASS_NAMES = "class_names";
const HELD_OUT = ["onnx_poolgrad.split", "onnx_poolgrad.patience"];
const ADAPTER = ".lora_A";
const ITEMS_READ = 64;

/** Carries over how the weights' images were prepared, and their classes numbered. */
export function withNotes<T extends Annotated>(target: T, source: Annotated): T {
  const notes = [CLASS_NAMES, "image_preprocessing"].map((key) => [key, entryOf(source, key) ?? entryOf(target, key)]);
  return withEntries(target, Object.fromEntries(notes));
}

/** What Python noted of its held-out samples goes with the counters. */
export function withSplit<T extends Annotated>(target: T, source: Annotated): T {
  return withEntries(target, Object.fromEntries(HELD_OUT.map((key) => [key, entryOf(source, key)])));
}

export function withMeaning<T extends Annotated>(file: T, step: Model, roles: Roles): T {
  return withMetadata(withSplit(withNotes(file, step), step), "trained_with", meaningOf(step, roles));
}

/** Throws if the tensors of this file would mean something else here. */
export function checkMeaning(file: Annotated, step: Model, roles: Roles): void {
  const own = meaningOf(step, roles);
  const saved = jsonMetadata(file, "trained_with", (fields: Partial<Meaning>) => ({ ...fields }));
  const unlike = (kind: keyof Meaning) =>
    Object.entries(saved?.[kind] ?? {}).filter(([name, old]) => String(own[kind][name] ?? old) !== String(old));
  for (const [name, alpha] of unlike("lora_alpha")) {
    throw new DataError(
      `the adapter of ${show(name)} was trained with an alpha of ${alpha}, and this graph's is ` +
        `${own.lora_alpha[name]}; export it with --lora-alpha ${alpha}`,
    );
  }
  const frozen = unlike("frozen").map(([key]) => key.slice(0, key.lastIndexOf(" ")));
  if (frozen.length) {
    throw new DataError(
      `the state was trained beside other values of the frozen ${listed(frozen)}; ` +
        "to take its tensors all the same, pass them as an object",
    );
  }
  for (const [name, old] of unlike("optimizer")) {
    throw new DataError(
      `the state was trained with the optimizer's ${name} as ${show(old)}, and this graph has ` +
        `${show(own.optimizer[name])}; export it with the same`,
    );
  }
  const [old, present] = [entryOf(file, CLASS_NAMES), entryOf(step, CLASS_NAMES)];
  if (old && present && old !== present) {
    throw new DataError(`the state was trained on the classes ${old}, and this graph has ${present}`);
  }
}

function meaningOf(step: Model, roles: Roles): Meaning {
  const noted = jsonMetadata(step, "lora", (fields: Record<string, { scale: number }>) => ({ ...fields }));
  const alphas = step.graph.initializer
    .filter(({ name }) => noted && name.endsWith(ADAPTER))
    .map(({ name, dims: [rank] }) => {
      const weight = name.slice(0, -ADAPTER.length);
      const scale = noted?.[weight]?.scale ?? scaleInBranch(forwardOf(step).model.graph, name);
      return [weight, Number((scale * Number(rank)).toPrecision(6))];
    });
  // The keys name the type, since adapters may move to a copy of their base in another precision.
  const checksums = step.graph.initializer
    .filter(({ name }) => roles.frozen.includes(name))
    .map((tensor) => [`${tensor.name} ${shortName(typeName(tensor.dataType))}`, checksum(tensor)]);
  return {
    lora_alpha: Object.fromEntries(alphas),
    optimizer: jsonMetadata(step, "optimizer", (fields: object) => ({ ...fields })) ?? {},
    frozen: Object.fromEntries(checksums),
  };
}

/** The adapter of a quantised weight is never merged, so only its nodes hold its scale. */
function scaleInBranch(net: GraphProto, adapter: string): number {
  const pending = [adapter];
  for (const value of pending) {
    for (const { opType, input, output } of net.node.filter((node) => node.input.includes(value))) {
      if (opType === "Mul") return Number(input.map((name) => constantOf(net, name)?.data).find(Boolean)?.[0] ?? 1);
      if (opType !== "Add" && opType !== "Shape") pending.push(...output);
    }
  }
  return 1;
}

/** Python's: of the shape as a tuple, and of a few items. There is none for strings, or items below a byte. */
function checksum(tensor: TensorProto): number | undefined {
  const [{ dims, rawData }, size] = [tensor, sizeOf(tensor.dims.map(Number))];
  const isInFields = !rawData.length && HELD_TYPES.includes(typeName(tensor.dataType));
  const bytes = isInFields ? bytesOf(decodeTensor(tensor)) : rawData;
  if (bytes.length < size) return undefined;
  const width = bytes.length / size;
  let total = crc32.str(`(${dims.join(", ")}${dims.length === 1 ? "," : ""})`);
  for (const start of [0, Math.floor(size / 2), Math.max(0, size - ITEMS_READ)]) {
    total = crc32.buf(bytes.subarray(start * width, (start + ITEMS_READ) * width), total);
  }
  return total >>> 0;
}
