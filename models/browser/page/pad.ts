/** A square to draw on with a pointer or the keyboard, or to drop an image on. */

import { find, messageOf } from "./dom.js";
import { onFiles } from "./files.js";
import { notify } from "./notices.js";
import { isBlank, PAD_SIDE, PEN_WIDTH, readPicture, toCanvas, toPicture } from "./pictures.js";
import { change, kept } from "./store.js";

type Point = [number, number];

const MOVES: Record<string, Point> = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const KEY_STRIDE = PAD_SIDE / 16;
const MOST_UNDOS = 20;

export class Pad {
  readonly #canvas: HTMLCanvasElement;
  readonly #context: CanvasRenderingContext2D;
  readonly #history: ImageData[] = [];
  #at: Point = [PAD_SIDE / 2, PAD_SIDE / 2];
  #isDown = false;

  constructor(
    private readonly root: HTMLElement,
    label: string,
  ) {
    root.append(document.importNode(find<HTMLTemplateElement>("#pad-template").content, true));
    const fields = { ariaLabel: label, width: PAD_SIDE, height: PAD_SIDE };
    this.#canvas = Object.assign(find<HTMLCanvasElement>("canvas", root), fields);
    this.#context = this.#canvas.getContext("2d", { willReadFrequently: true }) as CanvasRenderingContext2D;
    const pen = { lineWidth: PEN_WIDTH, lineCap: "round", fillStyle: "white", imageSmoothingEnabled: false };
    Object.assign(this.#context, pen);
    this.#paint(kept[`pad/${root.id}`]);
    this.#remember();
    find(".clear", root).addEventListener("click", () => this.clear());
    find(".undo", root).addEventListener("click", () => this.#undo());
    onFiles(root, (files) => this.#open(files).catch((fault) => notify(messageOf(fault))));
    this.#followPointer();
    this.#followKeys();
  }

  /** Nothing, if the pad is blank. */
  picture(side?: number): ImageData | undefined {
    return this.root.classList.contains("blank") ? undefined : toPicture(this.#canvas, side);
  }

  clear(): void {
    if (this.root.classList.contains("blank")) return;
    this.#paint();
    this.#changed();
  }

  #undo(): void {
    if (this.#history.length < 2) return;
    this.#paint(this.#history.splice(-2)[0]);
    this.#changed();
  }

  async #open([file, ...others]: File[]): Promise<void> {
    if (!file) return;
    if (others.length) notify(`A pad takes one image, so only “${file.name}” was opened. Drop several on a class.`);
    this.#paint(await readPicture(file, PAD_SIDE));
    this.#changed();
  }

  #paint(image?: ImageData): void {
    this.#context.fillRect(0, 0, PAD_SIDE, PAD_SIDE);
    if (image) this.#context.drawImage(toCanvas(image), 0, 0, PAD_SIDE, PAD_SIDE);
  }

  #remember(): ImageData {
    const image = this.#context.getImageData(0, 0, PAD_SIDE, PAD_SIDE);
    if (this.#history.push(image) > MOST_UNDOS + 1) this.#history.shift();
    this.root.classList.toggle("blank", isBlank(image));
    find(".undo", this.root).ariaDisabled = String(this.#history.length < 2);
    return image;
  }

  #changed(): void {
    change({ [`pad/${this.root.id}`]: this.#remember() });
  }

  #moveTo(point: Point): void {
    if (this.#isDown) {
      this.root.classList.remove("blank");
      this.#context.strokeStyle = find<HTMLInputElement>("[type=color]", this.root).value;
      this.#context.stroke(new Path2D(`M${this.#at} L${point}`));
    }
    this.#at = point;
  }

  /** One pointer draws at a time; a second finger or a palm is ignored. */
  #followPointer(): void {
    const canvas = this.#canvas;
    let drawing: number | undefined;
    const move = ({ offsetX, offsetY }: PointerEvent) =>
      this.#moveTo([(offsetX * PAD_SIDE) / canvas.clientWidth, (offsetY * PAD_SIDE) / canvas.clientHeight]);
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button !== 0 || drawing !== undefined) return;
      drawing = event.pointerId;
      canvas.setPointerCapture(drawing);
      this.#lift();
      move(event);
      this.#isDown = true;
      move(event);
    });
    canvas.addEventListener("pointermove", (event) => {
      // A busy page gets several moves as one.
      if (event.pointerId === drawing) for (const part of [...(event.getCoalescedEvents?.() ?? []), event]) move(part);
    });
    canvas.addEventListener("lostpointercapture", ({ pointerId }) => {
      if (pointerId !== drawing) return;
      drawing = undefined;
      this.#lift();
      this.#changed();
    });
    // Otherwise a fast stroke starts a fling, and the next tap only serves to stop that.
    canvas.addEventListener("touchstart", (event) => event.preventDefault(), { passive: false });
  }

  #followKeys(): void {
    this.#canvas.addEventListener("keydown", (event) => {
      if ((event.ctrlKey || event.metaKey) && event.key === "z") {
        event.stopPropagation();
        return this.#undo();
      }
      const move = MOVES[event.key];
      if (event.altKey || event.metaKey || (!move && event.key !== " " && event.key !== "Enter")) return;
      event.preventDefault();
      if (!move && !event.repeat) this.#isDown = !this.#isDown;
      const along = (axis: 0 | 1) => Math.min(PAD_SIDE, Math.max(0, this.#at[axis] + KEY_STRIDE * (move?.[axis] ?? 0)));
      this.#moveTo([along(0), along(1)]);
      this.#showPen();
      if (this.#isDown) this.#changed();
    });
    this.#canvas.addEventListener("focus", () => this.#canvas.matches(":focus-visible") && this.#showPen());
    this.#canvas.addEventListener("blur", () => this.#lift());
  }

  #showPen(): void {
    const pen = Object.assign(find(".pen", this.root), { hidden: false });
    const [left, top] = this.#at.map((place) => `${(place * this.#canvas.clientWidth) / PAD_SIDE}px`);
    Object.assign(pen.style, { left, top });
    pen.classList.toggle("down", this.#isDown);
  }

  #lift(): void {
    this.#isDown = false;
    find(".pen", this.root).hidden = true;
  }
}
