import { CLASSES, SIDE, makeBatch, seededRandom } from "./shapes.js";
import { StepGraph } from "./step-graph.js";

const STEPS = 300;
const BATCH = 32;
const SAMPLES = 8;
const PLOT = { left: 44, right: 628, top: 12, bottom: 232, highest: 2 };

const element = (id) => document.getElementById(id);

// Names come from the model file, so they only ever become text.
function add(parent, tag, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
}

function report(state, text) {
  element("status").dataset.state = state;
  element("status").textContent = text;
}

function plot(losses) {
  const x = (step) => PLOT.left + ((PLOT.right - PLOT.left) * step) / STEPS;
  const y = (loss) => PLOT.bottom - (PLOT.bottom - PLOT.top) * Math.min(loss / PLOT.highest, 1);
  element("curve").setAttribute("points", losses.map((loss, step) => `${x(step + 1)},${y(loss)}`).join(" "));
}

function showSamples({ pixels, labels }) {
  element("samples").replaceChildren();
  for (let image = 0; image < SAMPLES; image++) {
    const figure = add(element("samples"), "figure");
    const canvas = Object.assign(add(figure, "canvas"), { width: SIDE, height: SIDE });
    const picture = new ImageData(SIDE, SIDE);
    pixels.subarray(image * SIDE * SIDE, (image + 1) * SIDE * SIDE).forEach((value, cell) => {
      const grey = 100 * (value + 0.4);
      picture.data.set([grey, grey, grey, 255], 4 * cell);
    });
    canvas.getContext("2d").putImageData(picture, 0, 0);
    add(figure, "figcaption", CLASSES[labels[image]]);
  }
}

function showWeights({ session, state }) {
  element("weights").replaceChildren();
  for (const [name, tensor] of state) {
    if (!session.outputNames.includes(`${name}_grad`)) continue;
    const row = add(element("weights"), "tr");
    const norm = Math.sqrt(tensor.data.reduce((sum, value) => sum + value * value, 0));
    for (const text of [name, tensor.dims.join(" × "), norm.toFixed(3)]) add(row, "td", text);
  }
}

async function load() {
  const ort = await import("./node_modules/onnxruntime-web/dist/ort.wasm.min.mjs").catch(() => {
    throw new Error("onnxruntime-web is missing; run `npm install` in this folder");
  });
  const response = await fetch("step.onnx");
  if (!response.ok) throw new Error("step.onnx is missing; run make_step.py");
  return { ort, graph: await StepGraph.create(ort, new Uint8Array(await response.arrayBuffer())) };
}

async function train() {
  report("loading", "Loading…");
  const { ort, graph } = await load();
  const random = seededRandom(1);
  const losses = [];
  while (losses.length < STEPS) {
    const batch = makeBatch(random, BATCH);
    const loss = await graph.step({
      input: new ort.Tensor("float32", batch.pixels, [BATCH, 1, SIDE, SIDE]),
      labels: new ort.Tensor("int64", batch.labels, [BATCH]),
    });
    losses.push(loss);
    const progress = `Step ${losses.length} of ${STEPS}: loss ${loss.toFixed(3)}, from ${losses[0].toFixed(3)}`;
    report(losses.length < STEPS ? "training" : "done", progress);
    plot(losses);
    if (losses.length % 20 === 0 || losses.length === 1) {
      showSamples(batch);
      showWeights(graph);
    }
    await new Promise((resume) => setTimeout(resume)); // lets the browser paint
  }
  await graph.session.release();
}

element("train").addEventListener("click", async () => {
  element("train").disabled = true;
  await train().catch((error) => report("failed", `Cannot train: ${error.message ?? error}`));
  element("train").disabled = false;
});
