/** A person's work: in memory, in IndexedDB, and alike in all tabs. Each class and picture has its own key. */

import { createStore, entries, get, getMany, promisifyRequest } from "idb-keyval";
import type { Backend } from "onnx-poolgrad";
import { find, messageOf } from "./dom.js";
import { notify } from "./notices.js";

export interface Class {
  id: string;
  name: string;
  hue: number;
  /** Which of the sample classes it began as. */
  sample?: string;
}

export interface Picture {
  id: string;
  classId: string;
  image: ImageData;
}

/** Nets that were stored before pictures were scaled to their ink have only `classes`, `losses` and `checkpoint`. */
export interface Training {
  run?: string;
  /** In the order of the net's outputs. */
  classes: Class[];
  /** The ids of those that it learnt from. */
  pictures?: string[];
  crops?: true;
  losses: number[];
  /** A state file, which suits either backend's graph. */
  state?: Uint8Array;
  checkpoint?: Uint8Array;
}

interface Kept {
  [key: `class/${string}`]: Class;
  [key: `picture/${string}`]: Picture;
  [key: `pad/${string}`]: ImageData;
  training: Training;
  /** The net that the present one replaced. */
  earlier: Training;
  backend: Backend;
}

/** A value of undefined removes its key. */
type Changes = Record<string, Kept[keyof Kept] | undefined>;

const NAME = "onnx-poolgrad-page";
const PATIENCE_MS = 5000;

const store = createStore(NAME, "kept");
const tabs = new BroadcastChannel(NAME);
const listeners: (() => void)[] = [];
let canStore = true;
let lastTime = 0;

export const kept: Partial<Kept> = {};
export const onChange = (listener: () => void) => listeners.push(listener);
export const versionOf = (net?: Training) => `${net?.run}/${net?.losses.length}`;

/** Ids sort by age. */
export function newId(): string {
  lastTime = Math.max(lastTime + 1, Date.now());
  return `${lastTime}-${Math.random().toString(36).slice(2)}`;
}

export function allOf<Kind extends "class" | "picture">(kind: Kind): Kept[`${Kind}/`][] {
  const keys = Object.keys(kept).filter((key) => key.startsWith(`${kind}/`)) as `${Kind}/`[];
  return keys.sort().flatMap((key) => kept[key] ?? []) as Kept[`${Kind}/`][];
}

/** Makes all the changes at once, and returns those that undo them. */
export function change(changes: Changes): Changes {
  const before = Object.fromEntries(Object.keys(changes).map((key) => [key, kept[key as keyof Kept]]));
  show(changes);
  write(changes);
  return before;
}

/** As `change`, but only if the stored net is still `known`, which another tab may have replaced. */
export async function changeNet(known: Training | undefined, changes: Changes): Promise<boolean> {
  const isDone = (await write(changes, (net) => versionOf(net) === versionOf(known))) ?? true;
  if (isDone) show(changes);
  else await read(["training", "earlier"]);
  return isDone;
}

function show(changes: Changes): void {
  Object.assign(kept, changes);
  for (const listener of listeners) listener();
}

/** The page works without storage, as in some private windows, and says so. */
async function stored<T>(work: () => Promise<T>): Promise<T | undefined> {
  try {
    if (canStore) return await work();
  } catch (fault) {
    canStore = false;
    find("#kept").textContent = "This browser cannot keep your work, so a reload will lose it.";
    notify(`This browser cannot keep your work, so a reload will lose it: ${messageOf(fault)}`);
  }
}

function write(changes: Changes, isAllowed?: (net?: Training) => boolean): Promise<boolean | undefined> {
  return stored(() =>
    store("readwrite", async (table) => {
      if (isAllowed && !isAllowed(await promisifyRequest(table.get("training")))) return false;
      for (const [key, value] of Object.entries(changes)) value ? table.put(value, key) : table.delete(key);
      await promisifyRequest(table.transaction);
      tabs.postMessage(Object.keys(changes));
      return true;
    }),
  );
}

async function read(keys: (keyof Kept)[]): Promise<void> {
  const before = keys.map((key) => kept[key]);
  const values = await stored(() => getMany(keys, store));
  // What this tab changed meanwhile is newer.
  const news = keys.flatMap((key, at) => (values && kept[key] === before[at] ? [[key, values[at]]] : []));
  show(Object.fromEntries(news));
}

export async function recall(): Promise<void> {
  const all = await stored(async () => {
    const silence = () => new Promise((_, reject) => setTimeout(reject, PATIENCE_MS, "its storage does not answer"));
    await Promise.race([get("backend", store), silence()]);
    return entries(store);
  });
  Object.assign(kept, Object.fromEntries(all ?? []));
}

let lastRead = Promise.resolve();
tabs.onmessage = ({ data }) => {
  lastRead = lastRead.then(() => read(data));
};
