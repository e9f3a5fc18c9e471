/** Draws the loss curve. */

import { find, setText } from "./dom.js";

const REACH = 10;

/** The axis has room for `steps`. One batch's loss is noisy, so the line and the text give the mean of its neighbours. */
export function plotLosses(losses: number[], steps: number): void {
  const highest = Math.ceil(2 * losses.reduce((a, b) => Math.max(a, b), 1)) / 2;
  const points = (values: number[]) => values.map((loss, at) => `${(at + 1) / steps},${1 - loss / highest}`).join(" ");
  const trend = losses.map((_, at) => {
    const near = losses.slice(Math.max(0, at - REACH), at + REACH + 1);
    return near.reduce((sum, loss) => sum + loss) / near.length;
  });
  find("#losses").setAttribute("points", points(losses));
  find("#trend").setAttribute("points", points(trend));
  setText("#highest", highest.toFixed(1));
  setText("#last-step", String(steps));
  const [first, last] = [losses[0], trend.at(-1)].map((loss) => loss?.toFixed(3));
  setText("#progress", last ? `Step ${losses.length}: loss ${last}, from ${first}` : "");
}
