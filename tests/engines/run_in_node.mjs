// Runs models on onnxruntime-web. Each line of input is a job, and each line of output its answer, as JSON.
import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const ort = createRequire(`${process.env.ONNXRUNTIME_WEB_PREFIX}/`)("onnxruntime-web");
ort.env.wasm.numThreads = 1;

const ARRAYS = {
  bool: Uint8Array,
  float16: Uint16Array,
  float32: Float32Array,
  float64: Float64Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
};

const decode = (text) => Uint8Array.from(Buffer.from(text, "base64"));
const encode = (data) => Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("base64");

async function run(job) {
  const session = await ort.InferenceSession.create(decode(job.model), { logSeverityLevel: 4 });
  try {
    const feeds = Object.entries(job.feeds).map(([name, { type, dims, data }]) => [
      name,
      new ort.Tensor(type, new ARRAYS[type](decode(data).buffer), dims),
    ]);
    const results = await session.run(Object.fromEntries(feeds));
    return session.outputNames.map((name) => {
      const { type, dims, data } = results[name];
      return { type, dims, data: encode(data) };
    });
  } finally {
    await session.release();
  }
}

for await (const line of createInterface({ input: process.stdin })) {
  const answer = await run(JSON.parse(line)).then(
    (outputs) => ({ outputs }),
    (error) => ({ error: String(error) }),
  );
  console.log(JSON.stringify(answer));
}
