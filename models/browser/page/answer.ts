/** Shows what the net makes of the new picture. */

import { html, render } from "lit-html";
import type { Coach } from "./coach.js";
import { find, setText } from "./dom.js";
import { SIDE } from "./net.js";
import { toCanvas } from "./pictures.js";
import type { Explanation } from "./worker.js";

const SURE = 0.7;
const HEAT = [
  [11, 8, 32],
  [84, 22, 120],
  [188, 55, 104],
  [246, 134, 48],
  [252, 246, 178],
];

let painted: Explanation | undefined;

export function showAnswer(coach: Coach): void {
  const known = [...coach.known.values()];
  const isCurrent = !coach.fault && `${coach.answer?.ids}` === `${known.map(({ item }) => item.id)}`;
  const answer = isCurrent ? coach.answer : undefined;
  const chances = answer?.chances ?? [];
  const best = Math.max(...chances);
  const winner = known[chances.indexOf(best)]?.label;
  const verdict = best < SURE ? `Not sure. Perhaps “${winner}”.` : `It looks like “${winner}”.`;
  const advice = known.length ? "Draw or drop a picture here." : "Train the net first.";
  setText("#verdict", answer ? verdict : coach.fault ? "The net is not running." : advice);
  const rows = known.map(({ label, colour }, at) => {
    const share = `${Math.round(100 * (chances[at] ?? 0))}%`;
    return html`<li .style=${`--hue: ${colour}; --share: ${share}`}>
      <span>${label}</span><div class="bar"></div><span>${answer ? share : "–"}</span></li>`;
  });
  render(rows, find("#chances"));
  find("#try").ariaBusy = String(coach.isAnswering);
  if (answer !== painted) paintSaliency(answer);
  painted = answer;
}

/** The picture that the net got shows faintly through the map. */
function paintSaliency(answer?: Explanation): void {
  const canvas = find<HTMLCanvasElement>("#saliency");
  const context = canvas.getContext("2d") as CanvasRenderingContext2D;
  context.clearRect(0, 0, canvas.width, canvas.height);
  if (!answer) return;
  const pixels = [...answer.saliency].flatMap((value, cell) => {
    const place = value * (HEAT.length - 1);
    const [from = [], to = []] = [HEAT[Math.floor(place)], HEAT[Math.ceil(place)]];
    const ink = 1 - Math.min(...[0, 1, 2].map((colour) => answer.input[colour * SIDE * SIDE + cell] ?? 1));
    return [...from.map((start, colour) => start + ((to[colour] ?? 0) - start) * (place % 1) + 60 * ink), 255];
  });
  context.imageSmoothingQuality = "high";
  context.drawImage(toCanvas(new ImageData(Uint8ClampedArray.from(pixels), SIDE)), 0, 0, canvas.width, canvas.height);
}
