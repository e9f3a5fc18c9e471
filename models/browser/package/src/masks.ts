/** Makes Dropout's masks a function of the step's seed: the same function as in the Python trainer. */

import type { GraphProto, NodeProto } from "onnx-buf";
import { mersenne } from "pure-rand/generator/mersenne";
import { Builder } from "./builder.js";
import { show, warn } from "./errors.js";
import { allNodes, constantOf, type Model } from "./graph.js";
import { SEED } from "./roles.js";

const PRIME = 2 ** 31 - 1;
const KEY_LENGTH = 4;
const CAST_LIKE_OPSET = 15;

export function withSeededMasks(model: Model): Model {
  const { graph } = model;
  const drawing = allNodes(graph.node).filter((node) => isRandom(graph, node));
  const opset = model.opsetImport.find(({ domain }) => !domain)?.version ?? 0;
  const other = drawing.find(
    (node) => node.opType !== "Dropout" || !graph.node.includes(node) || opset < CAST_LIKE_OPSET,
  );
  if (other) {
    warn(`${show(other.opType)} draws other numbers here than in Python, whatever the seed; export with --seed-input`);
  }
  if (other || !drawing.length) return model;
  const b = new Builder(
    model,
    "masks",
    graph.node.filter((node) => !drawing.includes(node)),
  );
  const [seed, prime] = [b.input(SEED, "int64"), b.constant("int64", PRIME)];
  const hashed = (numbers: string, [factor = "", offset = "", ...constants]: string[]) => {
    const round = (x: string, y: string, z: string) => b.op("Mod", [b.op("Add", [b.op("Mul", [x, y]), z]), prime]);
    return constants.reduce((hash, constant) => round(hash, hash, constant), round(numbers, factor, offset));
  };
  const all = salts(KEY_LENGTH * drawing.length * KEY_LENGTH);
  const places = [...Array(KEY_LENGTH).keys()];
  for (const [index, node] of drawing.entries()) {
    const salt = (row: number, place: number) => all[(row * drawing.length + index) * KEY_LENGTH + place] ?? 0;
    const key = places.map((place) =>
      hashed(
        seed,
        places.map((row) => b.constant("int64", salt(row, place))),
      ),
    );
    addDropout(b, node, (cells) => hashed(cells, key));
  }
  return b.model;
}

function isRandom(graph: GraphProto, node: NodeProto): boolean {
  if (node.opType !== "Dropout") return !node.domain && /^(Random|Bernoulli$|Multinomial$)/.test(node.opType);
  return Boolean(node.input[2]) && node.input.slice(1).every((name) => Number(constantOf(graph, name)?.data[0]) !== 0);
}

/** What `numpy.random.RandomState(0).randint(1, PRIME, count)` gives. */
function salts(count: number): number[] {
  const [generator, found] = [mersenne(0), [] as number[]];
  while (found.length < count) {
    const salt = 1 + (generator.next() & PRIME);
    if (salt < PRIME) found.push(salt);
  }
  return found;
}

function addDropout(b: Builder, node: NodeProto, hash: (cells: string) => string): void {
  const [[x = "", given, isTraining = ""], [y, maskName]] = [node.input, node.output];
  const [int, float] = [(n: number) => b.constant("int64", n), (n: number) => b.constant("float32", n)];
  const cells = b.op("Range", [int(0), b.op("Size", [x]), int(1)]);
  // 24 bits, so that none rounds up to 1.
  const uniform = b.op("Mul", [b.cast(b.op("Div", [hash(cells), int(2 ** 7)]), "float32"), float(2 ** -24)]);
  const ratio = b.op("Mul", [given ? b.cast(given, "float32") : float(0.5), b.cast(isTraining, "float32")]);
  const mask = b.op(
    "GreaterOrEqual",
    [b.op("Reshape", [uniform, b.op("Shape", [x])]), ratio],
    {},
    maskName || undefined,
  );
  const scale = b.op("Reciprocal", [b.op("Sub", [float(1), ratio])]);
  b.op("Mul", [b.op("Mul", [x, b.op("CastLike", [mask, x])]), b.op("CastLike", [scale, x])], {}, y);
}
