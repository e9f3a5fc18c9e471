/** A square to draw on with a pointer or the keyboard, or to drop an image on. */

import { find, fromTemplate, messageOf, notify, onFiles } from "./dom.js";
import { isBlank, PAD_SIDE, PEN_WIDTH, readPicture, toPicture } from "./pictures.js";
import { keep } from "./store.js";

type Point = [number, number];

const MOVES: Record<string, Point> = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const KEY_STRIDE = 16;

export class Pad {
  onChange = () => {};
  readonly #canvas: HTMLCanvasElement;
  readonly #context: CanvasRenderingContext2D;
  #at: Point = [PAD_SIDE / 2, PAD_SIDE / 2];
  #isDown = false;

  constructor(
    private readonly root: HTMLElement,
    label: string,
    kept: ImageData | undefined,
  ) {
    root.append(fromTemplate("pad-template"));
    this.#canvas = Object.assign(find<HTMLCanvasElement>("canvas", root), { ariaLabel: label });
    this.#context = this.#canvas.getContext("2d", { willReadFrequently: true }) as CanvasRenderingContext2D;
    Object.assign(this.#context, { lineWidth: PEN_WIDTH, lineCap: "round", fillStyle: "white" });
    this.#context.fillRect(0, 0, PAD_SIDE, PAD_SIDE);
    if (kept) this.#context.putImageData(kept, 0, 0);
    root.classList.toggle("blank", !this.picture());
    find(".clear", root).addEventListener("click", () => this.clear());
    onFiles(root, ([file]) => file && this.#open(file).catch((fault) => notify(messageOf(fault))));
    this.#followPointer();
    this.#followKeys();
  }

  /** Nothing, if the pad is blank. */
  picture(): ImageData | undefined {
    const picture = toPicture(this.#canvas);
    return isBlank(picture) ? undefined : picture;
  }

  clear(): void {
    this.#context.fillRect(0, 0, PAD_SIDE, PAD_SIDE);
    this.#changed();
  }

  async #open(file: File): Promise<void> {
    this.#context.putImageData(await readPicture(file, PAD_SIDE), 0, 0);
    this.#changed();
  }

  #changed(): void {
    keep(`pad/${this.root.id}`, this.#context.getImageData(0, 0, PAD_SIDE, PAD_SIDE));
    this.root.classList.toggle("blank", !this.picture());
    this.onChange();
  }

  #moveTo(point: Point): void {
    if (this.#isDown) {
      this.root.classList.remove("blank");
      this.#context.strokeStyle = find<HTMLInputElement>("[type=color]", this.root).value;
      this.#context.stroke(new Path2D(`M${this.#at} L${point}`));
    }
    this.#at = point;
  }

  #followPointer(): void {
    const canvas = this.#canvas;
    const move = ({ offsetX, offsetY }: PointerEvent) =>
      this.#moveTo([(offsetX * PAD_SIDE) / canvas.clientWidth, (offsetY * PAD_SIDE) / canvas.clientHeight]);
    canvas.addEventListener("pointerdown", (event) => {
      if (event.button !== 0) return;
      canvas.setPointerCapture(event.pointerId);
      this.#lift();
      move(event);
      this.#isDown = true;
      move(event);
    });
    canvas.addEventListener("pointermove", (event) => canvas.hasPointerCapture(event.pointerId) && move(event));
    canvas.addEventListener("lostpointercapture", () => {
      this.#lift();
      this.#changed();
    });
  }

  #followKeys(): void {
    this.#canvas.addEventListener("keydown", (event) => {
      const move = MOVES[event.key];
      if (event.altKey || event.metaKey || (!move && event.key !== " " && event.key !== "Enter")) return;
      event.preventDefault();
      if (!move) this.#isDown = !this.#isDown;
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
