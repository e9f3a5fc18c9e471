// An endless supply of noisy outlines of four shapes, at random places and sizes.

export const SIDE = 24;

// Each gives a point's distance from the outline of radius r around the origin.
const OUTLINES = {
  ring: (x, y, r) => Math.abs(Math.hypot(x, y) - r),
  square: (x, y, r) => Math.abs(Math.max(Math.abs(x), Math.abs(y)) - r),
  plus: (x, y, r) => Math.max(Math.min(Math.abs(x), Math.abs(y)), Math.hypot(x, y) - r),
  cross: (x, y, r) => OUTLINES.plus((x + y) / Math.SQRT2, (x - y) / Math.SQRT2, r),
};
export const CLASSES = Object.keys(OUTLINES);

/** Numbers in [0, 1) that are the same on each visit. */
export function seededRandom(seed) {
  return () => (seed = (seed * 48271) % 2147483647) / 2147483647;
}

export function makeBatch(random, count) {
  const pixels = new Float32Array(count * SIDE * SIDE);
  const labels = new BigInt64Array(count);
  for (let image = 0; image < count; image++) {
    const label = Math.floor(random() * CLASSES.length);
    const radius = 4 + 4 * random();
    const [left, top] = [random(), random()].map((share) => radius + share * (SIDE - 1 - 2 * radius));
    for (let cell = 0; cell < SIDE * SIDE; cell++) {
      const distance = OUTLINES[CLASSES[label]]((cell % SIDE) - left, Math.floor(cell / SIDE) - top, radius);
      pixels[image * SIDE * SIDE + cell] = 2 * Math.max(0, 1 - distance) + 0.8 * (random() - 0.5);
    }
    labels[image] = BigInt(label);
  }
  return { pixels, labels };
}
