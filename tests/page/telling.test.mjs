// The page says what is so.
import assert from "node:assert/strict";
import { seeded, shape } from "./shapes.mjs";
import { folder, LINE, onBoth, POLE, visit } from "./visitor.mjs";

const RUNTIME = /ort-.*\.wasm$/;
const isOffered = (person, name) => person.button(name).isEnabled();

visit("a double press on Train trains to the end, once", async (person) => {
  await person.press("Use sample sketches");
  await person.settled();
  await person.pressTwice(person.button("Train"));
  await person.hold("Enter");
  await person.settled();
  assert.match(await person.text("#status"), /^Trained for 400 steps/);
}, onBoth);

let letThrough;
visit("while the runtime loads, Train can be stopped, and a second press changes nothing", async (person) => {
  await person.press("Use sample sketches");
  await person.press("Train");
  await person.press("Stop");
  await person.byKeyboard(person.button("Train"), "Enter", "Enter", "Space");
  assert.match(await person.text("#status"), /^Loading/);
  assert(!(await isOffered(person, "Download model")));
  letThrough();
  await person.settled();
  assert.match(await person.text("#status"), /^Trained for 400 steps/);
}, {
  before(context) {
    const gate = new Promise((open) => {
      letThrough = open;
    });
    return context.route(RUNTIME, (route) => gate.then(() => route.continue()));
  },
});

visit("the answer and the curve follow training, and a stopped run says how far it came", async (person) => {
  await person.press("Use sample sketches");
  await person.draw("try", ...shape("Spiral", seeded(1), 0.7));
  await person.page.evaluate(() => {
    const note = () => {
      const [status, chances, losses] = ["#status", "#chances", "#losses"].map((id) => document.querySelector(id));
      if (status.dataset.state === "training") window.painted.push([chances.textContent, losses.points.length]);
      requestAnimationFrame(note);
    };
    window.painted = [];
    note();
  });
  await person.train(80);
  const frames = await person.page.evaluate(() => window.painted);
  assert(new Set(frames.map(([chances]) => chances).filter((text) => text.includes("%"))).size > 1);
  assert(new Set(frames.map(([, steps]) => steps)).size > 10);
  assert.match(await person.text("#status"), new RegExp(`^Only ${await person.steps()} of 400 steps`));
});

visit("a removed class is neither the answer nor in the download", async (person) => {
  await person.withSamples(150);
  assert.match(await person.ask(...shape("Star", seeded(1), 0.5)), /Star/);
  await person.press("Remove Star");
  await person.card(1).getByLabel("Class name").fill("Heart");
  await person.settled();
  const { verdict, chances } = await person.shown();
  assert.deepEqual([verdict.includes("Star"), chances.map(([name]) => name)], [false, ["Heart", "Heart (2)"]]);
  await person.sees("#caveats", "The classes have changed");
  await person.download("removed");
  await person.press("Remove Heart (2)");
  assert(!(await isOffered(person, "Download model")));
  assert.equal(await person.text("#verdict"), "Train the net first.");
}, onBoth);

visit("changed pictures and classes without any get a word", async (person) => {
  await person.teach(0, LINE);
  await person.teach(1, POLE);
  await person.press("Add a class");
  await person.train(20);
  assert.equal(await person.text("#caveats"), "Training leaves out what has no pictures: “Class 3”.");
  await person.teach(1, POLE);
  await person.reload();
  await person.sees("#caveats", "The pictures have changed");
  await person.shoot("changed");
  await person.press("Train again");
  await person.settled();
  assert.doesNotMatch(await person.text("#caveats"), /changed/);
}, onBoth);

const PARTS = { runtime: RUNTIME, "runtime's script": /ort\.wasm.*js$/, worker: /worker-.*js$/, net: /step-.*onnx$/, crop: /crop-.*onnx$/ };
for (const [part, address] of Object.entries(PARTS)) {
  visit(`a failed download of the ${part} is told, and Train tries again`, async (person) => {
    await person.press("Use sample sketches");
    await person.sees("#status", "could not run");
    await person.press("Train");
    await person.sees("#status", "could not run");
    assert(await isOffered(person, "Train"));
    await person.shoot("failed");
    await person.context.unrouteAll();
    if (part === "worker") await person.press("Try again").then(() => person.settled());
    await person.train(10);
    assert(await isOffered(person, "Download model"));
  }, { before: (context) => context.route(address, (route) => route.abort()) });
}

visit("without our kernels, the net still trains", async (person) => {
  await person.withSamples(10);
  assert(await isOffered(person, "Download model"));
}, { before: (context) => context.route(/kernels-.*wasm$/, (route) => route.abort()) });

const STORAGE = {
  forbidden: `Object.defineProperty(window, "indexedDB", { get() { throw new DOMException("denied", "SecurityError"); } })`,
  silent: "IDBFactory.prototype.open = () => ({})",
  full: `IDBObjectStore.prototype.put = () => { throw new DOMException("full", "QuotaExceededError"); }`,
};
for (const [kind, script] of Object.entries(STORAGE)) {
  visit(`with ${kind} storage the page works, and says that it keeps nothing`, async (person) => {
    await person.sees("#notice", "cannot keep your work");
    await person.withSamples(10);
    await person.sees("footer", "cannot keep your work");
    assert(await isOffered(person, "Download model"));
  }, { before: (context) => context.addInitScript(script) });
}

visit("every rejected file is named, until that is dismissed", async (person) => {
  const names = ["<b>a.txt", "b.txt", "c.txt", "d.txt", "e.txt", "f.png"];
  const files = names.map((name) => ({ name, mimeType: "image/png", buffer: Buffer.from("no image") }));
  const [first, second] = [1, 2].map((n) => person.page.getByLabel(`Add images to Class ${n}`));
  await first.setInputFiles(files.slice(0, 5));
  await second.setInputFiles(files.slice(5));
  await second.setInputFiles([`${folder}/blank.png`, `${folder}/red0.png`]);
  await person.sees(".count", "1 picture");
  for (const name of [...names, "blank.png"]) await person.sees("#notice", `“${name}”`);
  await person.shoot("rejected");
  await person.press("Dismiss");
  assert(await person.page.locator("#notice").isHidden());
}, onBoth);

visit("files past a class's limit are counted", async (person) => {
  await person.page.getByLabel("Add images to Class 1").setInputFiles(Array(203).fill(`${folder}/red0.png`));
  await person.sees("#notice", "Left out: 3 files");
  assert.deepEqual(await person.counts(), [200, 0]);
});
