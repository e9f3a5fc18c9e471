/** Facts of the net that make_step.py writes, and how a picture becomes its input. */

export const SIDE = 32;
export const MOST_CLASSES = 10;
export const STEPS = 300;

const CELLS = SIDE * SIDE;

/** A turn in radians, a zoom along each axis, and a shift as a share of the side. */
export interface View {
  turn: number;
  zoom: [number, number];
  shift: [number, number];
}

const PLAIN: View = { turn: 0, zoom: [1, 1], shift: [0, 0] };

export const within = (reach: number) => reach * (2 * Math.random() - 1);

/** A few pictures go a long way if the net never sees one the same way twice. */
export function randomView(): View {
  const zoom = Math.exp(within(0.35) - 0.1);
  const stretch = Math.exp(within(0.12));
  return { turn: within(0.3), zoom: [zoom * stretch, zoom / stretch], shift: [within(0.13), within(0.13)] };
}

/** Red, green and blue planes, from 0 to 1. Beyond the picture, its edge goes on. */
export function toInput({ data, width }: ImageData, { turn, zoom, shift } = PLAIN): Float32Array {
  const planes = new Float32Array(3 * CELLS);
  const [cos, sin] = [Math.cos(turn), Math.sin(turn)];
  const pixel = (share: number) => Math.min(width - 1, Math.max(0, Math.floor((share + 0.5) * width)));
  // Each cell is the mean of four points.
  for (let row = 0; row < 2 * SIDE; row++) {
    for (let column = 0; column < 2 * SIDE; column++) {
      const x = ((column + 0.5) / (2 * SIDE) - 0.5 - shift[0]) / zoom[0];
      const y = ((row + 0.5) / (2 * SIDE) - 0.5 - shift[1]) / zoom[1];
      const source = 4 * (pixel(x * sin + y * cos) * width + pixel(x * cos - y * sin));
      for (let colour = 0; colour < 3; colour++) {
        const cell = colour * CELLS + (row >> 1) * SIDE + (column >> 1);
        planes[cell] = (planes[cell] ?? 0) + (data[source + colour] ?? 0) / (4 * 255);
      }
    }
  }
  return planes;
}

export function stacked(inputs: Float32Array[]): Float32Array {
  const batch = new Float32Array(inputs.length * 3 * CELLS);
  for (const [at, input] of inputs.entries()) batch.set(input, at * 3 * CELLS);
  return batch;
}
