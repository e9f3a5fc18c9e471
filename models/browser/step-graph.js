// Trains with any step graph that `onnx-poolgrad export --target standard --optimizer ...` wrote.
//
// It is one file with no imports, to be copied. The package in package/ does much more.
//
// Such a file holds each weight as an input's default. onnxruntime-web refuses to feed an input that has
// one, so the defaults are lifted out of the file first and fed like any other input.

const GRAPH = 7; // field numbers in onnx.proto
const INITIALIZER = 5;
const INPUT = 11;
const VALUE_NAME = 1;
const TENSOR = { dims: 1, type: 2, floats: 4, name: 8, raw: 9, doubles: 10 };
const TYPES = { 1: ["float32", Float32Array], 7: ["int64", BigInt64Array], 11: ["float64", Float64Array] };

export class StepGraph {
  static async create(ort, file) {
    const { model, defaults } = liftDefaults(ort, file);
    return new StepGraph(await ort.InferenceSession.create(model), defaults);
  }

  constructor(session, state) {
    this.session = session;
    /** A Map from each weight, moment and setting to its current tensor. */
    this.state = state;
  }

  /** Runs one step on the data inputs, keeps the new state and returns the loss. */
  async step(batch) {
    const carried = [...this.state.keys()].filter((name) => this.session.outputNames.includes(`${name}_next`));
    const [loss] = this.session.outputNames;
    const feeds = { ...Object.fromEntries(this.state), ...batch };
    const outputs = await this.session.run(feeds, [loss, ...carried.map((name) => `${name}_next`)]);
    for (const name of carried) this.state.set(name, outputs[`${name}_next`]);
    return outputs[loss].data[0];
  }
}

function liftDefaults(ort, file) {
  const model = readFields(file);
  const graphField = model.find((field) => field.number === GRAPH);
  if (!graphField) throw new Error("the file is not an ONNX model");
  const graph = readFields(graphField.value);
  const inputs = new Set(valuesOf(graph, INPUT).map((input) => textOf(readFields(input), VALUE_NAME)));

  const defaults = new Map();
  const kept = [];
  for (const field of graph) {
    const tensor = field.number === INITIALIZER ? readFields(field.value) : null;
    const name = tensor && textOf(tensor, TENSOR.name);
    if (inputs.has(name)) defaults.set(name, toTensor(ort, name, tensor));
    else kept.push(field.whole);
  }
  const body = join(kept);
  const others = model.filter((field) => field !== graphField).map((field) => field.whole);
  return { model: join([...others, varint((GRAPH << 3) | 2), varint(body.length), body]), defaults };
}

function toTensor(ort, name, fields) {
  const [type, Items] = TYPES[valuesOf(fields, TENSOR.type)[0]] ?? [];
  // Floats have the same bytes in their own fields as in the raw one.
  const parts = [TENSOR.raw, TENSOR.floats, TENSOR.doubles].flatMap((number) => valuesOf(fields, number));
  if (!type || !parts.length) throw new Error(`cannot read the stored value of ${name}`);
  return new ort.Tensor(type, new Items(join(parts).buffer), valuesOf(fields, TENSOR.dims));
}

/** A protobuf message's fields. Each has its number, its value, and its whole encoding. */
function readFields(bytes) {
  const fields = [];
  let at = 0;
  const readBytes = (count) => {
    if (!(at + count <= bytes.length)) throw new Error("the file is not an ONNX model");
    at += count;
    return bytes.subarray(at - count, at);
  };
  const readVarint = () => {
    for (let value = 0, scale = 1; ; scale *= 128) {
      const [byte] = readBytes(1);
      value += (byte & 127) * scale;
      if (byte < 128) return value;
    }
  };
  while (at < bytes.length) {
    const start = at;
    const key = readVarint();
    const kind = key & 7;
    const value = kind === 0 ? readVarint() : readBytes(kind === 2 ? readVarint() : { 1: 8, 5: 4 }[kind]);
    fields.push({ number: key >> 3, value, whole: bytes.subarray(start, at) });
  }
  return fields;
}

const valuesOf = (fields, number) => fields.filter((field) => field.number === number).map(({ value }) => value);
const textOf = (fields, number) => new TextDecoder().decode(valuesOf(fields, number)[0]);
const varint = (value) => (value < 128 ? [value] : [(value % 128) | 128, ...varint(Math.floor(value / 128))]);

function join(parts) {
  const joined = new Uint8Array(parts.reduce((length, part) => length + part.length, 0));
  let at = 0;
  for (const part of parts) {
    joined.set(part, at);
    at += part.length;
  }
  return joined;
}
