// Answers each line of input, a snippet and its arguments, with a line of output. It runs beside the package.
import { readFile, writeFile } from "node:fs/promises";
import { createInterface } from "node:readline";
import * as pg from "onnx-poolgrad";
import * as ort from "onnxruntime-web";
import { runSnippet } from "./bridge.mjs";

ort.env.wasm.numThreads = 1;
for await (const line of createInterface({ input: process.stdin })) {
  const [code, args] = JSON.parse(line);
  console.log(await runSnippet({ ...pg, ort, readFile, writeFile }, code, args));
}
