/** Facts of the net that make_step.py writes, and of its training. */

export const SIDE = 32;
export const MOST_CLASSES = 10;
/** For each press of Train. */
export const STEPS = 400;

const PEAK_RATE = 0.006;
const LAST_RATE = 0.0002;
const WARM_UP = 20;

/** After the warm-up the rate never rises, so that more training does not undo what was learnt. */
export function rateAt(step: number): number {
  return Math.min(PEAK_RATE * ((step + 1) / WARM_UP), Math.max(LAST_RATE, PEAK_RATE * (1 - step / STEPS)));
}
