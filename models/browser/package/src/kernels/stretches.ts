/** Runs on onnxruntime-web the stretches of nodes that the module leaves to it. */

import { create } from "@bufbuild/protobuf";
import { type NodeProto, type TensorProto, TensorProto_DataType as Type, ValueInfoProtoSchema } from "onnx-buf";
import { type Engine, type Host, openOrt, type Value } from "../engine.js";
import { messageOf } from "../errors.js";
import { allNodes, changed, type Dim, type Model, namesOf, typedValue, withGraph } from "../graph.js";
import { DOMAIN } from "../model-file.js";
import { sizeOf, typeCode, typeName } from "../tensors.js";
import { canHold, type Held, type Memory, MOST_AXES, shared } from "./memory.js";

/** The graph cannot be shared out between the module and onnxruntime-web, which may still run the whole. */
export class Indivisible extends Error {}

/** A tensor that stays in the module's memory between runs. */
export class Resident implements Value {
  readonly type: Value["type"];
  readonly dims: readonly number[];
  #isDisposed = false;

  constructor(
    readonly memory: Memory,
    readonly held: Held,
  ) {
    [this.type, this.dims] = [typeName(held.type) as Value["type"], held.dims];
  }

  /** Not a copy. */
  get data() {
    if (this.#isDisposed) throw new Error("the tensor is disposed");
    return this.memory.items(this.held);
  }

  async getData() {
    return this.data.slice();
  }

  dispose(): void {
    if (!this.#isDisposed) this.memory.drop(this.held);
    this.#isDisposed = true;
  }
}

export function hold(memory: Memory, value: Value): Held {
  if (value instanceof Resident && value.memory === memory) return shared(value.held);
  const type = typeCode(value.type);
  if (!canHold(type)) throw new Indivisible(`it has a tensor of the type ${value.type}`);
  return memory.upload(type, value.dims, value.data as ArrayBufferView);
}

export interface Stretch<Named = { name: string; stored?: TensorProto }> {
  nodes: NodeProto[];
  constants: Named[];
  inputs: Named[];
  outputs: Named[];
  /** By the shapes that they declare. */
  sessions: Map<string, Engine>;
}

/** Open sizes, but for what may be a list of sizes: onnxruntime's inference takes one of unknown length for empty. */
function declaredDims({ type, dims }: Held): Dim[] {
  const maySize = (type === Type.INT64 || type === Type.INT32) && dims.length === 1 && sizeOf(dims) <= MOST_AXES;
  return dims.map((size) => (maySize ? size : "?"));
}

/** Opens a session for each stretch when it first runs. */
export class Sessions {
  readonly #opened: Engine[] = [];

  constructor(
    private readonly host: Host,
    private readonly model: Model,
    readonly memory: Memory,
  ) {}

  async run(stretch: Stretch, inputs: Held[]): Promise<Held[]> {
    const key = inputs.map(declaredDims).join(" ");
    const session = stretch.sessions.get(key) ?? (await this.#open(stretch, inputs));
    stretch.sessions.set(key, session);
    const feeds = stretch.inputs.map(({ name }, at) => [name, new Resident(this.memory, inputs[at] as Held)] as const);
    const results = await session.run(new Map(feeds));
    return stretch.outputs.map(({ name }) => hold(this.memory, results.get(name) as Value));
  }

  async release(): Promise<void> {
    for (const session of this.#opened.splice(0)) await session.release();
    this.memory.release();
  }

  async #open(stretch: Stretch, values: Held[]): Promise<Engine> {
    const [{ nodes, constants }, inputs, outputs] = [stretch, namesOf(stretch.inputs), namesOf(stretch.outputs)];
    if (values.some(({ type }) => type === Type.BFLOAT16)) throw new Indivisible("it computes in bfloat16");
    const called = new Set(allNodes(nodes).map(({ opType }) => opType));
    const functions = this.model.functions.filter(({ domain, name }) => domain !== DOMAIN || called.has(name));
    // onnxruntime cannot always infer what a function gives.
    const made = new Set(nodes.flatMap(({ output }) => output));
    const declared = [...this.model.graph.valueInfo, ...this.model.graph.output].filter(({ name }) => made.has(name));
    const typed = new Map(
      declared.flatMap(({ name, type }) =>
        type?.value.case === "tensorType" ? [[name, typedValue(name, type.value.value.elemType)]] : [],
      ),
    );
    const part = withGraph(changed(this.model, { functions }), {
      node: nodes,
      input: values.map((held, at) => typedValue(inputs[at] as string, held.type, declaredDims(held))),
      output: outputs.map((name) => typed.get(name) ?? create(ValueInfoProtoSchema, { name })),
      initializer: constants.map(({ name, stored }) => changed(stored as TensorProto, { name })),
      valueInfo: [...typed.values()].filter(({ name }) => !outputs.includes(name)),
    });
    const session = await openOrt(this.host, part).catch((cause) => {
      throw new Indivisible(messageOf(cause), { cause });
    });
    this.#opened.push(session);
    if (session.givesTensors) return session;
    throw new Indivisible("it keeps a sequence or an optional value across our operators");
  }
}
