/**
 * Goes through a graph's nodes in order, with all tensors in the module's memory. A node that the module cannot run
 * waits, with those that depend on it, until one of their results is needed. They then go to onnxruntime-web together.
 */

import { type GraphProto, type NodeProto, type TensorProto, TensorProto_DataType as Type } from "onnx-buf";
import { show } from "../errors.js";
import { attribute, namesOf, operands, producers } from "../graph.js";
import { DOMAIN } from "../model-file.js";
import { bytesOf, decodeTensor, sizeOf } from "../tensors.js";
import { ARITHMETIC } from "./arithmetic.js";
import { Call, type Kernels, type Rule } from "./call.js";
import { byteSize, canHold, type Held, type Memory, shared } from "./memory.js";
import { MOVES } from "./moves.js";
import { Indivisible, type Sessions, type Stretch } from "./stretches.js";

const RULES = new Map(Object.entries({ ...MOVES, ...ARITHMETIC }));

/** To copy a tensor of so many items to onnxruntime-web and back costs about as much as another call to it. */
const LARGE = 2 ** 12;
/** Nodes wait no longer once they keep so many bytes alive. */
const MOST_WAITING_BYTES = 2 ** 25;

/** A value of the graph. `held` and `reads` are those of the present run. */
interface Variable {
  name: string;
  stored?: TensorProto;
  held?: Held;
  readers: number;
  reads: number;
}

interface Step {
  id: number;
  call: Call;
  /** With what its subgraphs read. */
  inputs: Variable[];
  outputs: Variable[];
  /** Is missing if only onnxruntime-web can run the node. */
  run?: (inputs: Held[]) => Held | Held[] | undefined | Promise<Held[]>;
  /** Whether it is worth a call to onnxruntime-web however small its inputs are. */
  isUrgent: boolean;
}

export class Program {
  readonly #memory: Memory;
  readonly #variables = new Map<string, Variable>();
  readonly #inputs: Variable[];
  readonly #outputs: Variable[];
  readonly #steps: Step[] = [];
  readonly #common: Kernels = new Map();
  readonly #stretches = new Map<string, Stretch<Variable>>();
  #waiting: Step[] = [];

  /** A subgraph has the `outer` values that its node reads as its inputs. `pause` may let the page draw. */
  constructor(
    private readonly sessions: Sessions,
    private readonly pause: () => Promise<void> | undefined,
    graph: GraphProto,
    outer: Variable[] = [],
  ) {
    this.#memory = sessions.memory;
    for (const { name, stored } of outer) this.#define(name, stored);
    this.#inputs = [
      ...outer.map(({ name }) => this.#known(name)),
      ...graph.input.map(({ name }) => this.#define(name)),
    ];
    for (const tensor of graph.initializer) this.#define(tensor.name, tensor);
    for (const node of sorted(graph)) {
      const constant = node.opType === "Constant" && attribute(node, "value")?.t;
      if (constant) this.#define(node.output[0] ?? "", constant);
      else this.#steps.push(this.#step(node));
    }
    this.#outputs = graph.output.map(({ name }) => this.#known(name));
    for (const variable of [...this.#outputs, ...this.#steps.flatMap((step) => step.inputs)]) variable.readers += 1;
  }

  /** Leaves the inputs as they are. The caller drops the results. */
  async run(inputs: (Held | undefined)[]): Promise<Held[]> {
    for (const variable of this.#variables.values()) variable.reads = 0;
    try {
      for (const [at, variable] of this.#inputs.entries()) {
        if (!variable.stored) this.#assign(variable, shared(inputs[at] as Held));
      }
      let waitingBytes = 0;
      for (const step of this.#steps) {
        if (step.run && isBlocked(step) && (step.isUrgent || step.inputs.some(isLarge))) await this.#flush();
        const running = isBlocked(step) ? undefined : this.#inModule(step);
        const results = running instanceof Promise ? await running : running;
        if (results) {
          this.#finish([step], step.outputs, Array.isArray(results) ? results : [results]);
          const pause = this.pause();
          if (pause) await pause;
          continue;
        }
        if (this.#waiting.push(step) === 1) waitingBytes = 0;
        for (const { held, stored } of step.inputs) waitingBytes += held && !stored ? byteSize(held) : 0;
        if (waitingBytes > MOST_WAITING_BYTES) await this.#flush();
      }
      await this.#flush();
      return this.#outputs.map((variable) => shared(this.#heldOf(variable)));
    } finally {
      this.#waiting = [];
      for (const variable of this.#variables.values()) this.#forget(variable);
    }
  }

  #define(name: string, stored?: TensorProto): Variable {
    const variable = { name, stored, held: undefined, readers: 0, reads: 0 };
    if (name) this.#variables.set(name, variable);
    return variable;
  }

  #known(name: string): Variable {
    const variable = this.#variables.get(name);
    if (!variable) throw new Indivisible(`nothing gives ${show(name)}`);
    return variable;
  }

  #step(node: NodeProto): Step {
    const own = node.input.filter(Boolean).map((name) => this.#known(name));
    const inner = new Set(operands(node).slice(own.length));
    const outer = [...inner].flatMap((name) => this.#variables.get(name) ?? []);
    const [call, inputs] = [new Call(this.#memory, node, this.#common), [...own, ...outer]];
    const step: Step = {
      id: this.#steps.length,
      call,
      inputs,
      outputs: node.output.map((name) => this.#define(name)),
      run: undefined,
      isUrgent: true,
    };
    if (node.opType === "If" && !node.domain) return { ...step, run: this.#branches(call, outer) };
    const hasGaps = node.input.slice(0, own.length).includes("");
    if (hasGaps || own.some(({ stored }) => stored && !canHold(stored.dataType))) return step;
    if (node.domain === DOMAIN) return { ...step, run: (held) => call.own(held) };
    const [known, rule] = (node.domain ? undefined : RULES.get(node.opType)) ?? ([] as Partial<Rule>);
    if (!rule || !own.length || !namesOf(node.attribute).every((name) => known?.includes(name))) return step;
    // onnxruntime-web cannot hand out bfloat16.
    return { ...step, run: (held) => rule(call, ...held), isUrgent: call.integer("to", 0) === Type.BFLOAT16 };
  }

  #branches({ node }: Call, outer: Variable[]): Step["run"] {
    const [ifTrue, ifFalse] = ["then_branch", "else_branch"].map((name) => {
      const graph = attribute(node, name)?.g;
      return graph && new Program(this.sessions, this.pause, graph, outer);
    });
    return ([condition, ...inputs]) => {
      if (condition?.type !== Type.BOOL || sizeOf(condition.dims) !== 1) return undefined;
      return (this.#memory.items(condition)[0] ? ifTrue : ifFalse)?.run(inputs);
    };
  }

  #inModule({ run, call, inputs }: Step) {
    if (!run) return undefined;
    call.spare = 0;
    const held = inputs.map((variable, at) => {
      const value = this.#heldOf(variable);
      const isLast = !variable.stored && variable.reads === variable.readers - 1 && value.block.users === 1;
      if (isLast && at < 31) call.spare |= 1 << at;
      return value;
    });
    return run(held);
  }

  /** A constant comes into the module's memory when it is first needed there, and stays. */
  #heldOf(variable: Variable): Held {
    if (variable.held) return variable.held;
    const stored = variable.stored as TensorProto;
    const [type, dims, raw] = [stored.dataType, stored.dims.map(Number), stored.rawData];
    if (!canHold(type)) throw new Indivisible(`${show(variable.name)} has a type that the module does not hold`);
    const bytes = raw.length === byteSize({ type, dims }) ? raw : bytesOf(decodeTensor(stored));
    variable.held = this.#memory.upload(type, dims, bytes);
    // So the frozen weights take memory once. Nothing reads a model after its sessions are released.
    if (bytes === raw && raw.length) stored.rawData = this.#memory.bytes(variable.held);
    return variable.held;
  }

  async #flush(): Promise<void> {
    const steps = this.#waiting.splice(0);
    const key = steps.map(({ id }) => id).join();
    const stretch = this.#stretches.get(key) ?? stretchOf(steps);
    this.#stretches.set(key, stretch);
    const { inputs, outputs } = stretch;
    const held = inputs.map((variable) => variable.held as Held);
    this.#finish(steps, outputs, outputs.length ? await this.sessions.run(stretch, held) : []);
  }

  #finish(steps: Step[], outputs: Variable[], results: Held[]): void {
    for (const [at, result] of results.entries()) this.#assign(outputs[at], result);
    if (results.length < outputs.length) throw new Indivisible("a node names more outputs than its operator has");
    for (const step of steps) {
      for (const variable of step.inputs) if (++variable.reads === variable.readers) this.#forget(variable);
    }
  }

  #assign(variable: Variable | undefined, held: Held): void {
    if (variable?.readers) variable.held = held;
    else this.#memory.drop(held);
  }

  #forget(variable: Variable): void {
    if (variable.stored || !variable.held) return;
    this.#memory.drop(variable.held);
    variable.held = undefined;
  }
}

function stretchOf(steps: Step[]): Stretch<Variable> {
  const reads = new Map<Variable, number>();
  for (const variable of steps.flatMap((step) => step.inputs)) reads.set(variable, (reads.get(variable) ?? 0) + 1);
  return {
    nodes: steps.map(({ call }) => call.node),
    constants: [...reads.keys()].filter(({ stored }) => stored),
    inputs: [...reads.keys()].filter(({ held, stored }) => held && !stored),
    outputs: steps.flatMap((step) => step.outputs).filter((y) => y.readers > (reads.get(y) ?? 0)),
    sessions: new Map(),
  };
}

const isBlocked = ({ inputs }: Step) => !inputs.every(({ held, stored }) => held ?? stored);
const isLarge = ({ held, stored }: Variable) => sizeOf(held?.dims ?? stored?.dims.map(Number) ?? []) >= LARGE;

/** The file's order, which export chose to save memory, except that a node must follow those that it reads. */
function sorted(graph: GraphProto): NodeProto[] {
  const [makers, seen, order] = [producers(graph), new Set<NodeProto>(), new Set<NodeProto>()];
  const stack = graph.node.toReversed();
  for (let node = stack.at(-1); node; node = stack.at(-1)) {
    if (seen.has(node)) order.add(stack.pop() as NodeProto);
    else
      stack.push(
        ...operands(node)
          .flatMap((name) => makers.get(name) ?? [])
          .filter((maker) => !seen.has(maker)),
      );
    seen.add(node);
  }
  return [...order];
}
