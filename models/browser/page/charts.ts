/** Draws the loss curve, the chances and the saliency map. */

import { colourOf, nameOf } from "./classes.js";
import { find, make } from "./dom.js";
import { SIDE } from "./net.js";
import type { Class } from "./store.js";

const HEAT = [
  [11, 8, 32],
  [84, 22, 120],
  [188, 55, 104],
  [246, 134, 48],
  [252, 246, 178],
];

/** The axis has room for `steps`. */
export function plotLosses(losses: number[], steps: number): void {
  const highest = Math.ceil(2 * losses.reduce((a, b) => Math.max(a, b), 1)) / 2;
  const points = (values: number[]) => values.map((loss, at) => `${(at + 1) / steps},${1 - loss / highest}`).join(" ");
  const trend = losses.map((_, at) => {
    const near = losses.slice(Math.max(0, at - 5), at + 6);
    return near.reduce((sum, loss) => sum + loss) / near.length;
  });
  find("#losses").setAttribute("points", points(losses));
  find("#trend").setAttribute("points", points(trend));
  find("#highest").textContent = highest.toFixed(1);
  find("#last-step").textContent = String(steps);
  const [first, last] = [losses[0], losses.at(-1)].map((loss) => loss?.toFixed(3));
  find("#progress").textContent = last ? `Step ${losses.length}: loss ${last}, from ${first}` : "";
}

export function showChances(classes: Class[], chances: number[]): void {
  const rows = classes.map((item, at) => {
    const [row, share] = [make("li"), `${Math.round(100 * (chances[at] ?? 0))}%`];
    row.append(
      make("span", { textContent: nameOf(item) }),
      make("div", { className: "bar" }),
      make("span", { textContent: share }),
    );
    row.style.setProperty("--hue", colourOf(item));
    row.style.setProperty("--share", share);
    return row;
  });
  find("#chances").replaceChildren(...rows);
}

export function showSaliency(saliency?: Float32Array): void {
  const canvas = find<HTMLCanvasElement>("#saliency");
  const context = canvas.getContext("2d") as CanvasRenderingContext2D;
  context.clearRect(0, 0, canvas.width, canvas.height);
  if (!saliency) return;
  const pixels = [...saliency].flatMap((value) => {
    const place = value * (HEAT.length - 1);
    const [from = [], to = []] = [HEAT[Math.floor(place)], HEAT[Math.ceil(place)]];
    return [...from.map((start, colour) => start + ((to[colour] ?? 0) - start) * (place % 1)), 255];
  });
  const small = new OffscreenCanvas(SIDE, SIDE);
  small.getContext("2d")?.putImageData(new ImageData(Uint8ClampedArray.from(pixels), SIDE), 0, 0);
  context.imageSmoothingQuality = "high";
  context.drawImage(small, 0, 0, canvas.width, canvas.height);
}
