/** The classes with their pictures, and what a person can do to them. */

import { counted, messageOf } from "./dom.js";
import { MOST_CLASSES } from "./net.js";
import { hint, notify, offerUndo } from "./notices.js";
import { readPicture } from "./pictures.js";
import { sampleClasses } from "./sketches.js";
import { allOf, type Class, change, newId, onChange, type Picture } from "./store.js";

const MOST_PICTURES = 200;
const HUES = [70, 15, 245, 150, 310, 200, 110, 345, 280, 45];

export interface Group {
  item: Class;
  /** The name, made unlike the others and never empty. */
  label: string;
  colour: string;
  pictures: Picture[];
}

let gathered: Group[] | undefined;
onChange(() => {
  gathered = undefined;
});

export function groups(): Group[] {
  gathered ??= gather();
  return gathered;
}

function gather(): Group[] {
  const [items, pictures, labels] = [allOf("class"), allOf("picture"), new Set<string>()];
  // A picture may arrive just as its class is removed, perhaps by another tab.
  for (const { classId: id } of pictures) {
    if (!items.some((item) => item.id === id)) items.push({ id, name: "Recovered", hue: 180 });
  }
  return items.map((item) => {
    const name = item.name.trim() || "Unnamed";
    let label = name;
    for (let copy = 2; labels.has(label); copy++) label = `${name} (${copy})`;
    labels.add(label);
    const own = pictures.filter(({ classId }) => classId === item.id);
    return { item, label, colour: `oklch(0.68 0.17 ${item.hue})`, pictures: own };
  });
}

export const filled = () => groups().filter(({ pictures }) => pictures.length);

export function addClass(fields: Partial<Class> = {}): Class | undefined {
  const items = groups().map(({ item }) => item);
  if (items.length >= MOST_CLASSES) return void hint(`The net has room for ${MOST_CLASSES} classes.`);
  const hue = HUES.find((each) => items.every((item) => item.hue !== each)) ?? 0;
  const item = { id: newId(), name: `Class ${HUES.indexOf(hue) + 1}`, hue, ...fields };
  change({ [`class/${item.id}`]: item });
  return item;
}

/** The samples get classes of their own, in place of those that were never used. */
export function addSamples() {
  const isUnused = ({ item, pictures }: Group) =>
    !pictures.length && (item.sample === item.name || /^Class \d+$/.test(item.name));
  const used = groups().filter((group) => !isUnused(group));
  const missing = sampleClasses().filter(
    ([name]) => !used.some(({ item, pictures }) => item.sample === name && pictures.length),
  );
  if (!missing.length) return hint("The sample sketches are here already.");
  if (used.length + missing.length > MOST_CLASSES) {
    return hint(`The samples need ${missing.length} of the net's ${MOST_CLASSES} classes. Remove some first.`);
  }
  for (const { item } of groups().filter(isUnused)) change({ [`class/${item.id}`]: undefined });
  for (const [sample, images] of missing) {
    const isTaken = used.some(({ label }) => label.toLowerCase() === sample.toLowerCase());
    const item = addClass({ name: isTaken ? `${sample} (sample)` : sample, sample });
    if (item) addPictures(item.id, images);
  }
}

/** Adds all, or none if they do not fit. */
export function addPictures(classId: string, images: ImageData[]): boolean {
  const present = allOf("picture").filter((picture) => picture.classId === classId);
  if (present.length + images.length > MOST_PICTURES) return false;
  const pictures = images.map((image) => ({ id: newId(), classId, image }));
  change(Object.fromEntries(pictures.map((picture) => [`picture/${picture.id}`, picture])));
  hint();
  return true;
}

export const FULL = `A class holds up to ${MOST_PICTURES} pictures.`;

export async function addFiles(classId: string, files: File[]): Promise<void> {
  for (const [at, file] of files.entries()) {
    const image = await readPicture(file).catch((fault) => notify(messageOf(fault)));
    if (image && !addPictures(classId, [image])) {
      return notify(`${FULL} Left out: ${counted(files.length - at, "file")}, from “${file.name}” on.`);
    }
  }
}

export function removePicture({ label }: Group, { id }: Picture): void {
  remove(`Removed a picture from “${label}”.`, [`picture/${id}`]);
}

export function removeClass({ item, label, pictures }: Group): void {
  remove(`Removed “${label}”.`, [`class/${item.id}`, ...pictures.map(({ id }) => `picture/${id}`)]);
}

function remove(text: string, keys: string[]): void {
  const before = change(Object.fromEntries(keys.map((key) => [key, undefined])));
  offerUndo(text, () => change(before));
}
