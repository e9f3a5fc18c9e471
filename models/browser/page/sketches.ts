/** Wobbly sample drawings, for a first look at the page. */

import { PAD_SIDE, PEN_WIDTH, paper, toPicture } from "./pictures.js";

/** A point of the outline, within a unit circle, for each share of the way round. */
type Outline = (share: number) => [number, number];

const polar = (turns: number, radius: number): [number, number] => [
  radius * Math.sin(2 * Math.PI * turns),
  -radius * Math.cos(2 * Math.PI * turns),
];

const OUTLINES: Record<string, Outline> = {
  Star: (share) => polar(share, 0.42 + 0.58 * Math.abs(((share * 10) % 2) - 1) ** 1.5),
  Heart: (share) => {
    const angle = 2 * Math.PI * share;
    const waves = [13, -5, -2, -1].reduce((sum, size, at) => sum + size * Math.cos((at + 1) * angle), 2.5);
    return [Math.sin(angle) ** 3, -waves / 16];
  },
  Spiral: (share) => polar(2.3 * share, 0.08 + 0.92 * share),
};

const around = (middle: number, reach: number) => middle + reach * (2 * Math.random() - 1);

function sketch(outline: Outline): ImageData {
  const context = paper(PAD_SIDE);
  const [width, height, phase] = [around(88, 16), around(88, 16), around(0, Math.PI)];
  context.translate(around(PAD_SIDE / 2, 12), around(PAD_SIDE / 2, 12));
  context.rotate(around(0, 0.3));
  for (let share = 0; share <= 1.001; share += 0.01) {
    const [x, y] = outline(share);
    context.lineTo(width * x + 4 * Math.sin(17 * share + phase), height * y + 4 * Math.cos(13 * share + phase));
  }
  Object.assign(context, { lineWidth: PEN_WIDTH, lineJoin: "round", lineCap: "round", strokeStyle: "#1b1f2a" });
  context.stroke();
  return toPicture(context.canvas);
}

export function sampleClasses(): [string, ImageData[]][] {
  return Object.entries(OUTLINES).map(([name, outline]) => [name, Array.from({ length: 8 }, () => sketch(outline))]);
}
