// Shapes as a hand draws them. They share no formula with the page's samples.

export function seeded(seed) {
  let state = seed * 7919 + 1;
  return (low, high) => {
    state = (state * 48271) % 2147483647;
    return low + ((high - low) * state) / 2147483647;
  };
}

const range = (count) => Array.from({ length: count + 1 }, (_, at) => at / count);
const mix = (a, b, share) => a.map((value, axis) => value + (b[axis] - value) * share);
const bezier = (points, share) =>
  points.length === 1 ? points[0] : bezier(points.slice(1).map((next, at) => mix(points[at], next, share)), share);
const arc = ([x, y], radius, from, to, steps) =>
  range(steps).map((share) => from + (to - from) * share).map((a) => [x + radius * Math.cos(a), y + radius * Math.sin(a)]);
const ruled = (corners) => corners.slice(1).flatMap((next, at) => range(4).map((share) => mix(corners[at], next, share)));

/** Each gives strokes, at any scale. */
const SHAPES = {
  // Quarter circles that grow by a step or by a factor, as with a pair of compasses.
  Spiral(random) {
    const [quarters, way] = [4 * random(1.5, 4), Math.sign(random(-1, 1))];
    const factor = random(0, 1) < 0.3 ? 1.08 : 1;
    let [centre, radius, angle] = [[0, 0], random(0.8, 2.5), random(0, 7)];
    const points = [];
    for (let left = quarters; left > 0; left--) {
      const end = angle + (way * Math.min(1, left) * Math.PI) / 2;
      points.push(...arc(centre, radius, angle, end, 6));
      const growth = radius * (factor - 1) + 1;
      centre = [centre[0] - growth * Math.cos(end), centre[1] - growth * Math.sin(end)];
      [radius, angle] = [radius + growth, end];
    }
    return [points];
  },
  // Two unlike halves: each a Bézier curve, or an arc and a straight side.
  Heart(random) {
    const [isCurved, tip] = [random(0, 1) < 0.6, random(1.1, 1.6)];
    return [1, -1].map((side) => {
      const controls = [[0, 0], [random(0.2, 0.6), -random(0.9, 1.3)], [random(1.7, 2.2), -random(0, 0.4)], [0, tip]];
      const lobe = random(0.45, 0.55);
      const round = arc([lobe, 0], lobe, Math.PI, 2.22 * Math.PI, 14);
      const half = isCurved ? range(24).map((share) => bezier(controls, share)) : [...round, ...ruled([round.at(-1), [0, tip]])];
      return half.map(([x, y]) => [side * x, y]);
    });
  },
  // An outline, or five lines that cross. No two points are alike.
  Star(random) {
    const [isCrossed, inner] = [random(0, 1) < 0.4, random(0.35, 0.55)];
    const corners = Array.from({ length: isCrossed ? 5 : 10 }, (_, at) => {
      const angle = (at * (isCrossed ? 144 : 36) - 90 + random(-6, 6)) * (Math.PI / 180);
      const radius = (isCrossed || at % 2 === 0 ? 1 : inner) * random(0.88, 1.12);
      return [radius * Math.cos(angle), radius * Math.sin(angle)];
    });
    return [ruled([...corners, corners[0]])];
  },
};

export const NAMES = Object.keys(SHAPES);

/** Strokes in shares of the pad: tilted, stretched, shaky, `size` across, and anywhere that they fit. */
export function shape(name, random, size) {
  const [tilt, stretch] = [random(-0.25, 0.25), random(0.85, 1.18)];
  let drift = [0, 0];
  const plain = SHAPES[name](random);
  const reach = Math.max(...plain.flat(2).map(Math.abs));
  const strokes = plain.map((stroke) =>
    stroke.map(([x, y]) => {
      drift = drift.map((value) => 0.8 * value + reach * random(-0.02, 0.02));
      return [stretch * (x * Math.cos(tilt) - y * Math.sin(tilt)) + drift[0], x * Math.sin(tilt) + y * Math.cos(tilt) + drift[1]];
    }),
  );
  const along = [0, 1].map((axis) => strokes.flat().map((point) => point[axis]));
  const [lows, extents] = [along.map((all) => Math.min(...all)), along.map((all) => Math.max(...all) - Math.min(...all))];
  const scale = (0.97 * size) / Math.max(...extents);
  const starts = extents.map((extent) => random(0.015, 0.985 - extent * scale));
  return strokes.map((stroke) => stroke.map((point) => point.map((value, axis) => starts[axis] + (value - lows[axis]) * scale)));
}
