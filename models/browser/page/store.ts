/** What the page keeps in IndexedDB. Each class and picture has its own key, so two tabs do not undo each other. */

import { createStore, delMany, entries, set } from "idb-keyval";
import type { Backend } from "onnx-poolgrad";
import { messageOf, notify } from "./dom.js";

export interface Class {
  id: string;
  name: string;
  hue: number;
}

export interface Picture {
  id: string;
  classId: string;
  image: ImageData;
}

export interface Training {
  /** In the order of the net's outputs. */
  classes: Class[];
  losses: number[];
  checkpoint: Uint8Array;
}

interface Kept {
  [key: `class/${string}`]: Class;
  [key: `picture/${string}`]: Picture;
  [key: `pad/${string}`]: ImageData;
  training: Training;
  backend: Backend;
}

const store = createStore("onnx-poolgrad-page", "kept");

/** The page works without storage, as in some private windows, and says so. */
function complain(fault: unknown): never[] {
  notify(`This browser cannot keep your work, so a reload will lose it: ${messageOf(fault)}`);
  return [];
}

let lastTime = 0;

/** Ids sort by age. */
export function newId(): string {
  lastTime = Math.max(lastTime + 1, Date.now());
  return `${lastTime}-${Math.random().toString(36).slice(2)}`;
}

export async function keep<K extends keyof Kept>(key: K, value: Kept[K]): Promise<void> {
  await set(key, value, store).catch(complain);
}

export async function forget(...keys: (keyof Kept)[]): Promise<void> {
  await delMany(keys, store).catch(complain);
}

export async function recall() {
  const all = await entries<string, unknown>(store).catch(complain);
  const under = (prefix: string) => all.filter(([key]) => key.startsWith(prefix)).map(([, value]) => value);
  const kept = Object.fromEntries(all) as Partial<Kept>;
  return { kept, classes: under("class/") as Class[], pictures: under("picture/") as Picture[] };
}
