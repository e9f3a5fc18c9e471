/** The list of classes, each with its pictures. */

import { find, fromTemplate, make, messageOf, notify, onFiles } from "./dom.js";
import { MOST_CLASSES } from "./net.js";
import type { Pad } from "./pad.js";
import { readPicture } from "./pictures.js";
import { sampleClasses } from "./sketches.js";
import { type Class, forget, keep, newId, type Picture } from "./store.js";

const MOST_PICTURES = 200;
const HUES = [70, 15, 245, 150, 310, 200, 110, 345, 280, 45];

export const colourOf = ({ hue }: Class) => `oklch(0.68 0.17 ${hue})`;
export const nameOf = ({ name }: Class) => name.trim() || "Unnamed";

interface Card {
  item: Class;
  pictures: Set<Picture>;
  root: HTMLElement;
}

export class ClassList {
  onChange = () => {};
  readonly #cards = new Set<Card>();

  constructor(
    private readonly pad: Pad,
    classes: Class[],
    pictures: Picture[],
  ) {
    for (const item of classes) {
      const card = this.#show(item);
      for (const picture of pictures) if (picture.classId === item.id) this.#showPicture(card, picture);
    }
    while (!classes.length && this.#cards.size < 2) this.#add();
    find("#add-class").addEventListener("click", () => {
      const card = this.#add();
      if (card) find<HTMLInputElement>(".name", card.root).select();
    });
    find("#examples").addEventListener("click", () => this.#addSamples());
  }

  /** The classes that have a picture. */
  filled(): { item: Class; images: ImageData[] }[] {
    const all = [...this.#cards].map(({ item, pictures }) => ({ item, images: [...pictures].map((p) => p.image) }));
    return all.filter(({ images }) => images.length);
  }

  /** The class as it is called now, if it is still there. */
  current(old: Class): Class {
    return [...this.#cards].find(({ item }) => item.id === old.id)?.item ?? old;
  }

  #add(name?: string): Card | undefined {
    const items = [...this.#cards].map(({ item }) => item);
    if (items.length >= MOST_CLASSES) return void notify(`The net has room for ${MOST_CLASSES} classes.`);
    const hue = HUES.find((each) => items.every((item) => item.hue !== each)) ?? 0;
    const item = { id: newId(), name: name ?? `Class ${HUES.indexOf(hue) + 1}`, hue };
    keep(`class/${item.id}`, item);
    return this.#show(item);
  }

  #addSamples(): void {
    for (const card of this.#cards) if (!card.pictures.size && /^Class \d+$/.test(card.item.name)) this.#remove(card);
    for (const [name, images] of sampleClasses()) {
      const card = [...this.#cards].find(({ item }) => item.name === name) ?? this.#add(name);
      if (card) for (const image of images) this.#addPicture(card, image);
    }
  }

  #show(item: Class): Card {
    const root = find(".class", fromTemplate("class-template"));
    const card = { item, root, pictures: new Set<Picture>() };
    const name = Object.assign(find<HTMLInputElement>(".name", root), { value: item.name });
    const label = () => {
      find(".add-drawing", root).ariaLabel = `Add drawing to ${nameOf(item)}`;
      find("[type=file]", root).ariaLabel = `Add images to ${nameOf(item)}`;
      find(".remove", root).ariaLabel = `Remove ${nameOf(item)}`;
    };
    name.addEventListener("input", () => {
      item.name = name.value;
      keep(`class/${item.id}`, item);
      label();
      this.onChange();
    });
    find(".add-drawing", root).addEventListener("click", () => {
      const image = this.pad.picture();
      if (!image) notify("Draw something on the pad first.");
      else if (this.#addPicture(card, image)) this.pad.clear();
    });
    find(".remove", root).addEventListener("click", () => {
      if (card.pictures.size && !confirm(`Remove “${nameOf(item)}” and its pictures?`)) return;
      this.#remove(card);
      find("#add-class").focus();
    });
    onFiles(root, (files) => this.#addFiles(card, files));
    label();
    root.style.setProperty("--hue", colourOf(item));
    find("#classes").append(root);
    this.#cards.add(card);
    return card;
  }

  #remove(card: Card): void {
    forget(`class/${card.item.id}`, ...[...card.pictures].map(({ id }) => `picture/${id}` as const));
    this.#cards.delete(card);
    card.root.remove();
    this.onChange();
  }

  async #addFiles(card: Card, files: File[]): Promise<void> {
    const faults: string[] = [];
    for (const file of files) {
      const image = await readPicture(file).catch((fault) => void faults.push(messageOf(fault)));
      if (!this.#cards.has(card) || (image && !this.#addPicture(card, image))) return;
    }
    if (faults.length)
      notify(faults.slice(0, 3).join(" ") + (faults.length > 3 ? ` ${faults.length - 3} more were left out.` : ""));
  }

  #addPicture(card: Card, image: ImageData): boolean {
    const hasRoom = card.pictures.size < MOST_PICTURES;
    notify(hasRoom ? "" : `A class holds up to ${MOST_PICTURES} pictures.`);
    if (!hasRoom) return false;
    const picture = { id: newId(), classId: card.item.id, image };
    keep(`picture/${picture.id}`, picture);
    this.#showPicture(card, picture);
    this.onChange();
    return true;
  }

  #showPicture(card: Card, picture: Picture): void {
    const { width, height } = picture.image;
    const button = make("button", { type: "button", ariaLabel: "Remove this picture", title: "Remove" });
    button.appendChild(make("canvas", { width, height })).getContext("2d")?.putImageData(picture.image, 0, 0);
    button.addEventListener("click", () => {
      const neighbour = button.nextElementSibling ?? button.previousElementSibling ?? find(".add-drawing", card.root);
      (neighbour as HTMLElement).focus();
      button.remove();
      card.pictures.delete(picture);
      forget(`picture/${picture.id}`);
      this.onChange();
    });
    card.pictures.add(picture);
    find(".pictures", card.root).append(button);
  }
}
