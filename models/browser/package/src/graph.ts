/** Looks into ONNX graphs and cuts parts out of them. A part shares its nodes and tensors with the whole. */

import { create } from "@bufbuild/protobuf";
import {
  AttributeProto_AttributeType,
  type GraphProto,
  type ModelProto,
  type NodeProto,
  NodeProtoSchema,
  type TensorProto,
  type ValueInfoProto,
  ValueInfoProtoSchema,
} from "onnx-buf";
import { decodeTensor, typeName } from "./tensors.js";
import type { Tensor } from "./types.js";

export type Model = ModelProto & { graph: GraphProto };

/** A size that may be anything is its symbol, or "?". */
export type Dim = number | string;

export interface Slot {
  name: string;
  type: string;
  dims: Dim[] | undefined;
}

export const namesOf = (values: { name: string }[]) => values.map((value) => value.name);

/** A shallow copy of a message. Spreading would lose the defaults that it inherits. */
export function changed<T extends object>(message: T, changes: Partial<T>): T {
  return Object.assign(Object.create(Object.getPrototypeOf(message)), message, changes);
}

export function withGraph(model: Model, changes: Partial<GraphProto>): Model {
  return changed(model, { graph: changed(model.graph, changes) });
}

export function slotOf({ name, type }: ValueInfoProto): Slot {
  const tensor = type?.value.case === "tensorType" ? type.value.value : undefined;
  const dims = tensor?.shape?.dim.map(({ value }) => {
    if (value.case === "dimValue") return value.value < 0 ? "?" : Number(value.value);
    return value.value || "?";
  });
  return { name, type: typeName(tensor?.elemType ?? 0), dims };
}

export function typedValue(name: string, elemType: number, dims?: Dim[]): ValueInfoProto {
  const sized = (size: Dim) =>
    typeof size === "number" ? { value: { case: "dimValue", value: BigInt(size) } as const } : {};
  const shape = dims && { dim: dims.map(sized) };
  return create(ValueInfoProtoSchema, { name, type: { value: { case: "tensorType", value: { elemType, shape } } } });
}

export function makeNode(opType: string, input: string[], output: string, ints: Record<string, number> = {}) {
  const type = AttributeProto_AttributeType.INT;
  const attribute = Object.entries(ints).map(([name, value]) => ({ name, type, i: BigInt(value) }));
  return create(NodeProtoSchema, { opType, input, output: [output], attribute });
}

export function attribute(node: NodeProto, name: string) {
  return node.attribute.find((each) => each.name === name);
}

export function textAttribute(node: NodeProto, name: string): string | undefined {
  const found = attribute(node, name);
  return found && new TextDecoder().decode(found.s);
}

/** The inputs that have no default. */
export function dataInputs(graph: GraphProto): ValueInfoProto[] {
  const stored = new Set(namesOf(graph.initializer));
  return graph.input.filter((value) => !stored.has(value.name));
}

export function producers(graph: GraphProto): Map<string, NodeProto> {
  return new Map(graph.node.flatMap((node) => node.output.filter(Boolean).map((name) => [name, node] as const)));
}

export function constantOf(graph: GraphProto, name: string | undefined): Tensor | undefined {
  const node = graph.node.find((each) => each.opType === "Constant" && each.output[0] === name);
  const stored = node ? attribute(node, "value")?.t : graph.initializer.find((tensor) => tensor.name === name);
  return stored && decodeTensor(stored);
}

export function isRandom(graph: GraphProto, node: NodeProto): boolean {
  if (node.opType !== "Dropout") return !node.domain && /^(Random|Bernoulli$|Multinomial$)/.test(node.opType);
  return Boolean(node.input[2]) && node.input.slice(1).every((name) => Number(constantOf(graph, name)?.data[0]) !== 0);
}

function subgraphs(node: NodeProto): GraphProto[] {
  return node.attribute.flatMap((each) => (each.g ? [each.g] : each.graphs));
}

export function allNodes(nodes: NodeProto[]): NodeProto[] {
  return nodes.flatMap((node) => [node, ...subgraphs(node).flatMap((graph) => allNodes(graph.node))]);
}

/** What a node reads, itself or from inside its subgraphs. */
export function operands(node: NodeProto): string[] {
  const inner = subgraphs(node).flatMap((graph) => [...graph.node.flatMap(operands), ...namesOf(graph.output)]);
  return [...node.input, ...inner].filter(Boolean);
}

export function storedTensors(model: Model): TensorProto[] {
  const nodes = allNodes([model.graph, ...model.functions].flatMap((body) => body.node));
  return [
    ...[model.graph, ...nodes.flatMap(subgraphs)].flatMap((graph) => graph.initializer),
    ...nodes.flatMap((node) => node.attribute.flatMap((each) => (each.t ? [each.t] : each.tensors))),
  ];
}

/** The part that computes `outputs`. The inner values that are `given` become inputs. */
export function extract(model: Model, outputs: string[], given: ValueInfoProto[] = []): Model {
  const { graph } = model;
  const makers = producers(graph);
  for (const { name } of given) makers.delete(name);
  const needed = new Set(outputs);
  const nodes = new Set<NodeProto>();
  for (const name of needed) {
    const node = makers.get(name);
    if (!node || nodes.has(node)) continue;
    nodes.add(node);
    for (const operand of operands(node)) needed.add(operand);
  }
  const known = new Map([...graph.valueInfo, ...graph.input, ...graph.output].map((value) => [value.name, value]));
  const isNeeded = ({ name }: { name: string }) => needed.has(name);
  return withGraph(model, {
    node: graph.node.filter((node) => nodes.has(node)),
    input: [...graph.input, ...given].filter(isNeeded),
    output: outputs.map((name) => known.get(name) ?? create(ValueInfoProtoSchema, { name })),
    initializer: graph.initializer.filter(isNeeded),
    valueInfo: graph.valueInfo.filter(({ name }) => needed.has(name) && makers.has(name) && !outputs.includes(name)),
  });
}

/** Gives values other names, in subgraphs too. */
export function renamed(graph: GraphProto, names: Map<string, string>): GraphProto {
  const rename = (name: string) => names.get(name) ?? name;
  const named = <T extends { name: string }>(values: T[]) =>
    values.map((value) => changed(value, { name: rename(value.name) } as Partial<T>));
  return changed(graph, {
    node: graph.node.map((node) =>
      changed(node, {
        input: node.input.map(rename),
        output: node.output.map(rename),
        attribute: node.attribute.map((each) => (each.g ? changed(each, { g: renamed(each.g, names) }) : each)),
      }),
    ),
    input: named(graph.input),
    output: named(graph.output),
    valueInfo: named(graph.valueInfo),
    initializer: named(graph.initializer),
  });
}
