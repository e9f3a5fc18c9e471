/** Makes Dropout's masks a function of the step's seed: the same function as in the Python trainer. */

import type { GraphProto, NodeProto } from "onnx-buf";
import { mersenne } from "pure-rand/generator/mersenne";
import { Builder } from "./builder.js";
import { show, warn } from "./errors.js";
import { allNodes, attribute, constantOf, type Model } from "./graph.js";
import { SEED } from "./roles.js";
import { typeCode } from "./tensors.js";

const PRIME = 2 ** 31 - 1;
const KEY_LENGTH = 4;
const CAST_LIKE_OPSET = 15;

/** From a shape to float32 numbers in [0, 1). */
type Uniform = (shape: string) => string;

/** The custom target's Dropout draws only a key, with RandomUniform. */
const DRAWS = new Map([
  ["Dropout", addDropout],
  ["RandomUniform", addRandomUniform],
]);

export function withSeededMasks(model: Model): Model {
  const { graph } = model;
  const drawing = allNodes(graph.node).filter((node) => isRandom(graph, node));
  const opset = model.opsetImport.find(({ domain }) => !domain)?.version ?? 0;
  const other = drawing.find(
    (node) => !DRAWS.has(node.opType) || !graph.node.includes(node) || opset < CAST_LIKE_OPSET,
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
    DRAWS.get(node.opType)?.(b, node, (shape) => uniform(b, shape, (cells) => hashed(cells, key)));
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

function uniform(b: Builder, shape: string, hash: (cells: string) => string): string {
  const int = (value: number) => b.constant("int64", value);
  const cells = b.op("Range", [int(0), b.op("ReduceProd", [shape], { keepdims: 0 }), int(1)]);
  // 24 bits, so that none rounds up to 1.
  const bits = b.cast(b.op("Div", [hash(cells), int(2 ** 7)]), "float32");
  return b.op("Reshape", [b.op("Mul", [bits, b.constant("float32", 2 ** -24)]), shape]);
}

function addDropout(b: Builder, node: NodeProto, draw: Uniform): void {
  const [[x = "", given, isTraining = ""], [y, maskName]] = [node.input, node.output];
  const float = (value: number) => b.constant("float32", value);
  const ratio = b.op("Mul", [given ? b.cast(given, "float32") : float(0.5), b.cast(isTraining, "float32")]);
  const mask = b.op("GreaterOrEqual", [draw(b.op("Shape", [x])), ratio], {}, maskName || undefined);
  const scale = b.op("Reciprocal", [b.op("Sub", [float(1), ratio])]);
  b.op("Mul", [b.op("Mul", [x, b.op("CastLike", [mask, x])]), b.op("CastLike", [scale, x])], {}, y);
}

function addRandomUniform(b: Builder, node: NodeProto, draw: Uniform): void {
  const [low, high] = [attribute(node, "low")?.f ?? 0, attribute(node, "high")?.f ?? 1];
  const drawn = draw(b.constant("int64", attribute(node, "shape")?.ints.map(Number) ?? []));
  const spread = b.op("Add", [b.op("Mul", [drawn, b.constant("float32", high - low)]), b.constant("float32", low)]);
  b.op("Cast", [spread], { to: Number(attribute(node, "dtype")?.i ?? typeCode("float32")) }, node.output[0]);
}
