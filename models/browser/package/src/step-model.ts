/** The graph that a trainer runs: the step graph without its gradient outputs, and with a few nodes more. */

import { Builder } from "./builder.js";
import { ModelError } from "./errors.js";
import { changed, extract, type Model, namesOf, slotOf } from "./graph.js";
import { withSeededMasks } from "./masks.js";
import { GRAD, NEXT, type Roles, SEED } from "./roles.js";
import { isFloat } from "./tensors.js";

/** An output with each new tensor's sum, which shows NaN or infinity without a copy from the GPU. */
export const SUMS = "onnx_poolgrad/sums";
/** An input by which the gradients are multiplied, and an output with their norm after that. */
export const [UNSCALE, NORM] = ["onnx_poolgrad/unscale", "onnx_poolgrad/norm"];

const CLIPPING_EPS = 1e-6; // PyTorch's

export const summed = (roles: Roles) => roles.state.filter(({ type }) => isFloat(type));

export function stepModel(step: Model, roles: Roles, maxNorm: number | null, isScaled: boolean): Model {
  let model = extract(step, [roles.loss.name, ...roles.state.map(({ name }) => name + NEXT)]);
  if (!namesOf(step.graph.input).includes(SEED)) model = withSeededMasks(model);
  if (maxNorm !== null || isScaled) model = withScaledGradients(model, step, roles, maxNorm);
  const b = new Builder(model, "sums");
  b.output(
    b.stack(
      summed(roles).map(({ name }) => b.op("ReduceSum", [b.cast(name + NEXT, "float32")])),
      SUMS,
    ),
    "float32",
  );
  return b.model;
}

/** The optimizer gets them unscaled and clipped. The backward pass may read one too, and gets it as it was. */
function withScaledGradients(model: Model, step: Model, roles: Roles, maxNorm: number | null): Model {
  const gradients = step.graph.output.filter(({ name }) => roles.trained.some((weight) => weight + GRAD === name));
  const updated = namesOf(roles.state).filter((name) => roles.trained.includes(name) || name.startsWith("optimizer/"));
  const update = extract(
    step,
    updated.map((name) => name + NEXT),
    gradients,
  ).graph;
  if (namesOf(update.input).some((name) => namesOf(roles.data).includes(name))) {
    throw new ModelError("the graph's optimizer reads more of a batch than its gradients; export it again");
  }
  const slots = new Map(gradients.map((value) => [value.name, slotOf(value)]));
  const readers = new Set(update.node.filter((node) => node.input.some((name) => slots.has(name))));
  const b = new Builder(
    model,
    "gradients",
    model.graph.node.filter((node) => !readers.has(node)),
  );
  const float = (value: number) => b.constant("float32", value);

  let factor = b.input(UNSCALE, "float32");
  const squares = [...slots.keys()].map((name) => b.op("ReduceSumSquare", [b.cast(name, "float32")]));
  const root = b.op("Sqrt", [b.op("ReduceSum", [b.stack(squares)], { keepdims: 0 })]);
  b.output(b.op("Mul", [root, factor], {}, NORM), "float32");
  if (maxNorm !== null) {
    const share = b.op("Div", [float(maxNorm), b.op("Add", [NORM, float(CLIPPING_EPS)])]);
    factor = b.op("Mul", [factor, b.op("Min", [share, float(1)])]);
  }
  for (const node of readers) {
    const input = node.input.map((name) => {
      const type = slots.get(name)?.type;
      if (!type) return name;
      const wide = type === "float64" ? type : "float32";
      const scaled = b.op("Mul", [b.cast(name, wide), b.cast(factor, wide)]);
      // Narrowing it again would lose what loss scaling has saved.
      return node.opType === "Cast" ? scaled : b.cast(scaled, type);
    });
    b.model.graph.node.push(changed(node, { input }));
  }
  return b.model;
}
