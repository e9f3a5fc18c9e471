/**
 * Gives a step graph of format 1 the recipe's nodes, as Python writes them, for one session. They guard no tensor,
 * so the results of a step that fails must be dropped. onnxruntime sorts the nodes itself.
 */

import { create } from "@bufbuild/protobuf";
import { base64Decode } from "@bufbuild/protobuf/wire";
import { type NodeProto, type TensorProto, TensorProtoSchema } from "onnx-buf";
import { ModelError } from "../errors.js";
import {
  allNodes,
  attribute,
  changed,
  extract,
  isRandom,
  type Model,
  makeNode,
  namesOf,
  renamed,
  slotOf,
  typedValue,
  withGraph,
} from "../graph.js";
import { parseModel } from "../model-file.js";
import { findRoles, GRAD, LEARNING_RATE, NEXT, type Roles, SEED } from "../roles.js";
import { convert, encodeTensor, isFloat, typeCode } from "../tensors.js";
import { RECIPE, UNIFORM } from "./graphs.js";

const LOSS_SCALE = "recipe/loss_scale";

export function withRecipe(step: Model): Model {
  const [{ graph }, roles, recipe] = [step, findRoles(step), parseModel(base64Decode(RECIPE)).graph];
  const b = new Builder(recipe.node, recipe.initializer);
  addMeasures(b, roles);
  const isScaled = addLossScale(b, step, roles.loss.name + GRAD);
  const own = withSeededDraws(b, step, withRecipeFed(b, step, roles));
  // Without scaling, the scale stays a constant.
  const inputs = recipe.input.filter(({ name }) => isScaled || !name.endsWith("_scale"));
  if (!namesOf(graph.input).includes(SEED)) inputs.push(typedValue(SEED, typeCode("int64")));
  const isKept = ({ name }: { name: string }) => name !== roles.loss.name + GRAD;
  return withGraph(step, {
    node: [...own, ...b.nodes],
    input: [...graph.input.filter(isKept), ...inputs],
    output: [...graph.output, ...recipe.output],
    initializer: [...graph.initializer.filter(isKept), ...b.constants.values()],
  });
}

class Builder {
  readonly constants: Map<string, TensorProto>;

  constructor(
    readonly nodes: NodeProto[],
    constants: TensorProto[],
  ) {
    this.constants = new Map(constants.map((tensor) => [tensor.name, tensor]));
  }

  op(opType: string, inputs: string[], ints: Record<string, number> = {}, name = this.newName()): string {
    this.nodes.push(makeNode(opType, inputs, name, ints));
    return name;
  }

  cast(value: string, type: string, name?: string): string {
    return this.op("Cast", [value], { to: typeCode(type) }, name);
  }

  /** A scalar, or a vector. */
  constant(type: string, value: number | number[], name = this.newName()): string {
    const tensor = { type, dims: Array.isArray(value) ? [value.length] : [], data: convert(type, [value].flat()) };
    this.constants.set(name, encodeTensor(create(TensorProtoSchema, { name, dataType: typeCode(type) }), tensor));
    return name;
  }

  newName(): string {
    return `recipe/spliced/${this.nodes.length + this.constants.size}`;
  }
}

/** What the recipe judges a step by. A tensor's sum shows NaN or infinity. */
function addMeasures(b: Builder, { loss, state, trained }: Roles): void {
  const one = b.constant("int64", [1]);
  const measure = (opType: string, names: string[], suffix: string, result: string) => {
    const items = names.map((name) => b.op("Reshape", [b.op(opType, [b.cast(name + suffix, "float32")]), one]));
    b.op("Concat", items, { axis: 0 }, result);
  };
  measure("ReduceSumSquare", trained, GRAD, "recipe/gradient_squares");
  measure("ReduceSum", namesOf(state.filter(({ type }) => isFloat(type))), NEXT, "recipe/state_sums");
  b.op("ReduceSum", [b.cast(loss.name, "float32")], { keepdims: 0 }, "recipe/loss");
}

/** The scale takes the place of the input that holds the loss's own gradient. Without one it is always 1. */
function addLossScale(b: Builder, { graph }: Model, lossGradient: string): boolean {
  const [inputs, half] = [graph.input.map(slotOf), typeCode("float16")];
  const seed = inputs.find(({ name }) => name === lossGradient);
  const hasHalves =
    inputs.some(({ type }) => type === "float16") ||
    graph.initializer.some(({ dataType }) => dataType === half) ||
    allNodes(graph.node).some((node) => node.opType === "Cast" && Number(attribute(node, "to")?.i) === half);
  const largest = !seed || !hasHalves ? 1 : seed.type === "float16" ? 2 ** 15 : 2 ** 24;
  b.constant("float32", largest, "recipe/largest_scale");
  if (largest < 2 ** 24) b.constant("float32", largest, LOSS_SCALE);
  const shape = b.constant("int64", seed?.dims?.map(() => 1) ?? []);
  if (seed) b.cast(b.op("Reshape", [LOSS_SCALE, shape]), seed.type, seed.name);
  return largest > 1;
}

/** The optimizer gets the scheduled rate, and the gradients unscaled and clipped. The backward pass may read one too. */
function withRecipeFed(b: Builder, step: Model, { data, state, trained }: Roles): NodeProto[] {
  const gradients = step.graph.output.filter(({ name }) => trained.some((weight) => weight + GRAD === name));
  const updated = state.filter(({ name }) => trained.includes(name) || name.startsWith("optimizer/"));
  const results = updated.map(({ name }) => name + NEXT);
  const update = extract(step, results, gradients).graph;
  if (namesOf(update.input).some((name) => namesOf(data).includes(name))) {
    throw new ModelError("the graph's optimizer reads more of a batch than its gradients; export it again");
  }
  const [optimizer, types] = [new Set(update.node), new Map(gradients.map((x) => [x.name, slotOf(x).type]))];
  const source = (name: string, reader: NodeProto) => {
    const type = types.get(name);
    if (!type) return name === LEARNING_RATE ? "recipe/rate" : name;
    const wide = type === "float64" ? type : "float32";
    const scaled = b.op("Mul", [b.cast(name, wide), b.cast("recipe/gradient_factor", wide)]);
    // Narrowing it again would lose what loss scaling has saved.
    return reader.opType === "Cast" ? scaled : b.cast(scaled, type);
  };
  return step.graph.node.map((node) =>
    optimizer.has(node) ? changed(node, { input: node.input.map((name) => source(name, node)) }) : node,
  );
}

/**
 * Returns the nodes that stay. onnxruntime's own Dropout follows no seed, and is not in the WebGPU build.
 * Where export has spelt one out, its mask or key comes from RandomUniform or RandomUniformLike.
 */
function withSeededDraws(b: Builder, { graph }: Model, nodes: NodeProto[]): NodeProto[] {
  const drawing = nodes.filter((node) => /^(Dropout|RandomUniform)/.test(node.opType) && isRandom(graph, node));
  const float = (value: number) => b.constant("float32", value);
  for (const [index, node] of drawing.entries()) {
    const [[x = "", given, isTraining = ""], [y, maskName]] = [node.input, node.output];
    if (node.opType === "Dropout") {
      const ratio = b.op("Mul", [given ? b.cast(given, "float32") : float(0.5), b.cast(isTraining, "float32")]);
      const mask = b.op("GreaterOrEqual", [uniform(b, index, b.op("Shape", [x])), ratio], {}, maskName || undefined);
      const scale = b.op("Reciprocal", [b.op("Sub", [float(1), ratio])]);
      b.op("Mul", [b.op("Mul", [x, b.op("CastLike", [mask, x])]), b.op("CastLike", [scale, x])], {}, y);
    } else {
      const [low, high] = [attribute(node, "low")?.f ?? 0, attribute(node, "high")?.f ?? 1];
      const shape = x ? b.op("Shape", [x]) : b.constant("int64", attribute(node, "shape")?.ints.map(Number) ?? []);
      const spread = b.op("Add", [b.op("Mul", [uniform(b, index, shape), float(high - low)]), float(low)]);
      const to = Number(attribute(node, "dtype")?.i ?? 0);
      if (to) b.op("Cast", [spread], { to }, y);
      else b.op("CastLike", [spread, x || spread], {}, y);
    }
  }
  return nodes.filter((node) => !drawing.includes(node));
}

/** The step's `index`th draw of float32 numbers in [0, 1). */
function uniform(b: Builder, index: number, shape: string): string {
  const { graph } = parseModel(base64Decode(UNIFORM));
  const names = new Map(graph.node.flatMap((node) => node.output).map((name) => [name, `recipe/${index}/${name}`]));
  names.set("seed", b.op("Add", [SEED, b.constant("int64", index)])).set("shape", shape);
  b.nodes.push(...renamed(graph, names).node);
  return names.get("uniform") as string;
}
