/** Sample drawings, in as many styles as people have. */

import { PAD_SIDE, PEN_WIDTH, PICTURE_SIDE, surface, toPicture } from "./pictures.js";

type Point = [number, number];
/** Gives the next free choice of a sketch, between two bounds. */
type Choose = (low: number, high: number) => number;

const EACH = 50;
const INKS = ["#1b1f2a", "#1b1f2a", "#d92d20", "#1b1f2a", "#2563eb", "#1b1f2a", "#16a34a", "#1b1f2a", "#e0a000"];
// Multiples of a prime's root spread evenly, so that a few sketches cover each choice's range.
const PRIMES = [2, 3, 5, 7, 11, 13, 19, 23, 29, 31, 41, 43, 47, 53, 59, 61];

const polar = (turns: number, radius: number): Point => [
  radius * Math.sin(2 * Math.PI * turns),
  -radius * Math.cos(2 * Math.PI * turns),
];
const trace = (steps: number, at: (share: number) => Point) =>
  Array.from({ length: steps + 1 }, (_, step) => at(step / steps));

/** Each lies about within a unit circle. */
const OUTLINES: Record<string, (choose: Choose) => Point[]> = {
  Star(choose) {
    const [style, waist, turn] = [choose(0, 1), choose(0.3, 0.6), choose(-0.1, 0.1)];
    if (style < 0.3) return trace(5, (share) => polar(2 * share + turn, 1));
    const corners = style < 0.85 ? 10 : 12;
    return trace(corners, (share) => polar(share + turn, Math.round(share * corners) % 2 ? waist : 1));
  },
  Heart(choose) {
    const [notch, belly, lobe] = [choose(0.8, 1.5), choose(0, 0.45), choose(1.3, 3.2)];
    return trace(80, (share) => {
      const [sin, cos] = [Math.sin(2 * Math.PI * share), Math.cos(2 * Math.PI * share)];
      const waves = [13, -5, -2, -1].reduce(
        (sum, size, at) => sum + size * Math.cos((at + 1) * 2 * Math.PI * share),
        2.5,
      );
      const dip = (notch - 1) * 0.6 * Math.max(0, cos) ** 6;
      return [Math.sign(sin) * Math.abs(sin) ** (cos > 0 ? lobe : 3 - 4 * belly), dip - waves / 15];
    });
  },
  Spiral(choose) {
    // Loose spirals differ most among themselves, so there are more of them.
    const turns = (1.2 + 3.2 * choose(0, 1) ** 2) * Math.sign(choose(-1, 1));
    const [start, eye, growth] = [choose(0, 1), 0.25 * choose(0, 1) ** 2, choose(0.8, 1.6)];
    return trace(200, (share) => polar(start + turns * share, 1.1 * (eye + (1 - eye) * share ** growth)));
  },
};

function sketch(outline: (choose: Choose) => Point[], index: number, isFilled: boolean): ImageData {
  const roots = PRIMES.map(Math.sqrt);
  const choose: Choose = (low, high) => low + (high - low) * (((index + 1) * (roots.shift() ?? 0)) % 1);
  const context = surface(PICTURE_SIDE);
  const [size, stretch, phase] = [choose(0.36, 0.38) * PAD_SIDE, choose(0.88, 1.12), choose(0, 7)];
  // A thick pen stands for a small drawing.
  const lineWidth = PEN_WIDTH * 0.7 * 3.2 ** choose(0, 1);
  context.scale(PICTURE_SIDE / PAD_SIDE, PICTURE_SIDE / PAD_SIDE);
  context.translate(PAD_SIDE / 2, PAD_SIDE / 2);
  context.rotate(choose(-0.2, 0.2));
  for (const [x, y] of outline(choose)) {
    const [right, down] = [0.05 * Math.sin(4 * y + phase), 0.05 * Math.cos(5 * x + 2 * phase)];
    context.lineTo(size * stretch * (x + right), (size / stretch) * (y + down));
  }
  Object.assign(context, { lineWidth, lineJoin: "round", lineCap: "round", strokeStyle: INKS[index % INKS.length] });
  context.stroke();
  context.fillStyle = context.strokeStyle;
  if (isFilled) context.fill();
  return toPicture(context.canvas);
}

export function sampleClasses(): [string, ImageData[]][] {
  return Object.entries(OUTLINES).map(([name, outline]) => [
    name,
    Array.from({ length: EACH }, (_, index) => sketch(outline, index, name !== "Spiral" && index % 10 === 3)),
  ]);
}
