/** How a picture becomes the net's input: as it is, or varied for training. */

import { SIDE } from "./net.js";

/** A view is taken from planes of twice the net's side. */
export const LARGE = 2 * SIDE;

/** A turn in radians, a zoom along each axis, a shift as a share of the side, and pixels by which lines grow. */
interface View {
  turn: number;
  zoom: [number, number];
  shift: [number, number];
  bolder: number;
}

const PLAIN: View = { turn: 0, zoom: [1, 1], shift: [0, 0], bolder: 0 };

export const within = (reach: number) => reach * (2 * Math.random() - 1);

/** A few pictures go a long way if the net never sees one the same way twice. */
export function randomView(): View {
  const [zoom, stretch] = [Math.exp(within(0.12) - 0.03), Math.exp(within(0.15))];
  return {
    turn: within(0.3),
    zoom: [zoom * stretch, zoom / stretch],
    shift: [within(0.05), within(0.05)],
    // A small drawing has thick lines once it is scaled to its ink.
    bolder: Number(Math.random() < 0.3),
  };
}

/** Red, green and blue planes, from 0 to 1. */
export function toPlanes({ data }: ImageData): Float32Array {
  const [planes, area] = [new Float32Array((data.length / 4) * 3), data.length / 4];
  for (let at = 0; at < planes.length; at++) planes[at] = (data[4 * (at % area) + Math.floor(at / area)] ?? 0) / 255;
  return planes;
}

/** Each cell is the mean of four points. Beyond the picture, its edge goes on. */
export function toInput(planes: Float32Array, { turn, zoom, shift, bolder } = PLAIN): Float32Array {
  const input = new Float32Array(3 * SIDE * SIDE);
  const [cos, sin] = [Math.cos(turn), Math.sin(turn)];
  const pixel = (share: number) => Math.min(LARGE - 1 - bolder, Math.max(bolder, Math.floor((share + 0.5) * LARGE)));
  const read = (at: number) => planes[at] ?? 1;
  for (let row = 0; row < LARGE; row++) {
    for (let column = 0; column < LARGE; column++) {
      const x = ((column + 0.5) / LARGE - 0.5 - shift[0]) / zoom[0];
      const y = ((row + 0.5) / LARGE - 0.5 - shift[1]) / zoom[1];
      const source = pixel(x * sin + y * cos) * LARGE + pixel(x * cos - y * sin);
      for (let colour = 0; colour < 3; colour++) {
        const [at, cell] = [colour * LARGE * LARGE + source, (colour * SIDE + (row >> 1)) * SIDE + (column >> 1)];
        const value = bolder ? Math.min(read(at - 1), read(at + 1), read(at - LARGE), read(at + LARGE)) : read(at);
        input[cell] = (input[cell] ?? 0) + value / 4;
      }
    }
  }
  return input;
}

export function stacked(inputs: Float32Array[]): Float32Array {
  const batch = new Float32Array(inputs.length * 3 * SIDE * SIDE);
  for (const [at, input] of inputs.entries()) batch.set(input, at * input.length);
  return batch;
}
