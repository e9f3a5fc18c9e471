// Each of the page's jobs, by mouse, keyboard and touch.
import assert from "node:assert/strict";
import { readFile } from "node:fs/promises";
import { NAMES, seeded, shape } from "./shapes.mjs";
import { folder, LINE, onBoth, onPhone, POLE, visit } from "./visitor.mjs";

const MARKUP = "<img src=x onerror=alert(1)>";

async function drop(person, target, names) {
  const files = await Promise.all(names.map(async (name) => [name, [...(await readFile(`${folder}/${name}`))]]));
  const dataTransfer = await person.page.evaluateHandle((files) => {
    const transfer = new DataTransfer();
    for (const [name, bytes] of files) transfer.items.add(new File([new Uint8Array(bytes)], name));
    return transfer;
  }, files);
  await target.dispatchEvent("drop", { dataTransfer });
}

// WebGPU runs in software here, so that run is stopped early.
for (const [backend, name, steps] of [["wasm", "WebAssembly"], ["webgpu", "WebGPU", 50]]) {
  visit(`drawn, dropped and picked pictures are learnt on ${name}, and kept`, async (person) => {
    const { page } = person;
    await page.getByLabel("Runs on").selectOption(backend);
    await person.byKeyboard(person.button("Train"), "Enter");
    await person.sees("#notice", "at least two classes");
    await person.card(0).getByLabel("Class name").fill(MARKUP);
    await person.teach(0, LINE);
    await person.byKeyboard(page.locator("#teach-pad canvas"), "Space", ...Array(6).fill("ArrowLeft"), "Space");
    await person.byKeyboard(person.button(`Add drawing to ${MARKUP}`), "Enter");
    await person.card(1).getByLabel("Class name").fill("Red");
    await drop(person, person.card(1), ["red0.png", "red1.jpg"]);
    await person.byKeyboard(person.button("Add a class"), "Enter");
    await page.keyboard.type("Blue");
    await page.getByLabel("Add images to Blue").setInputFiles([0, 1].map((n) => `${folder}/blue${n}.png`));
    await person.sees(".class:last-child .count", "2 pictures");
    await person.train(steps);

    assert.equal(await person.ask([[0.2, 0.62], [0.8, 0.6]]), `It looks like “${MARKUP}”.`);
    const glow = await page.locator("#saliency").evaluate((canvas) => {
      const reds = canvas.getContext("2d").getImageData(0, 0, 256, 256).data.filter((_, at) => at % 4 === 0).sort();
      return reds.at(-1) - reds[0];
    });
    assert(glow > 150);
    await drop(person, page.locator("#try-pad"), ["new.png"]);
    await person.sees("#verdict", "Blue");
    await person.settled();
    const before = await person.shown();
    assert.deepEqual(before.classes, [[MARKUP, 2], ["Red", 2], ["Blue", 2]]);
    assert(before.status.includes(name) && before.losses.at(-1) < before.losses[0] / 4);
    await person.reload();
    assert.deepEqual(await person.shown(), before);
    await person.download(backend);
    await page.getByLabel("Runs on").selectOption(backend === "wasm" ? "webgpu" : "wasm");
    await person.settled();
    assert.deepEqual((await person.shown()).chances, before.chances);
    assert.deepEqual([person.dialogs, await page.locator("img").count()], [[], 0]);
  });
}

visit("the first visit, in pictures", async (person) => {
  await person.settled();
  await person.shoot("empty");
  await person.withSamples();
  await person.draw("teach", ...shape("Star", seeded(4), 0.75));
  assert.match(await person.ask(...shape("Heart", seeded(5), 0.6)), /Heart/);
  await person.shoot("trained");
  for (const name of NAMES) {
    await person.page.locator("#try-pad [type=color]").fill("#c026d3");
    assert.match(await person.ask(...shape(name, seeded(6), 0.5)), new RegExp(name));
  }
}, onBoth);

visit("a class is one tab stop, however many pictures it has", async (person) => {
  await person.press("Use sample sketches");
  await person.card(0).getByLabel("Class name").focus();
  let tabs = 0;
  for (; !(await person.card(1).locator(":focus").count()); tabs++) await person.page.keyboard.press("Tab");
  assert.equal(tabs, 5);
  await person.byKeyboard(person.card(1).getByRole("radio").first(), "ArrowRight", "ArrowRight");
  assert(await person.card(1).getByLabel("Picture 48").isChecked());
});

visit("a second finger draws nothing", async (person) => {
  const pad = person.page.locator("#teach-pad canvas");
  const [a, b, c, d] = await person.spots(pad, [[0.2, 0.2], [0.2, 0.5], [0.8, 0.2], [0.8, 0.5]]);
  const fingers = (...spots) => spots.map((spot, id) => ({ ...spot, id }));
  await person.touch("touchStart", ...fingers(a));
  await person.touch("touchStart", ...fingers(a, c));
  await person.touch("touchMove", ...fingers(b, d));
  await person.touch("touchEnd");
  const [own, ...others] = await person.inkAt(pad, [0.2, 0.35], [0.8, 0.35], [0.5, 0.2], [0.5, 0.35], [0.5, 0.5]);
  assert(own > 200);
  assert.deepEqual(others, [0, 0, 0, 0]);
}, onPhone);

visit("a tap just after a fast stroke counts", async (person) => {
  await person.page.setViewportSize({ width: 360, height: 2600 });
  const [tap] = await person.spots(person.card(0).locator(".add-drawing"), [[0.5, 0.5]]);
  const line = Array.from({ length: 8 }, (_, at) => [0.5, 0.9 - at / 10]);
  const stroke = await person.spots(person.page.locator("#teach-pad canvas"), line);
  for (let round = 0; round < 3; round++) {
    // The stated times give the stroke its speed, however busy this machine is.
    let timestamp = Date.now() / 1000;
    const send = (type, ...touchPoints) =>
      person.devtools.send("Input.dispatchTouchEvent", { type, touchPoints, timestamp: (timestamp += 0.01) });
    for (const [at, spot] of stroke.entries()) await send(at ? "touchMove" : "touchStart", spot);
    await send("touchEnd");
    await send("touchStart", tap);
    await send("touchEnd");
    await person.card(0).locator("canvas").nth(round).waitFor({ timeout: 10_000 });
  }
}, onPhone);

visit("a new picture comes into view, with a count", async (person) => {
  await person.press("Use sample sketches");
  await person.card(2).getByRole("radio").last().scrollIntoViewIfNeeded();
  await person.teach(2, POLE);
  await person.sees(".class:last-child .count", "51 pictures");
  const isOnTop = (tile) => {
    const { x, y, width, height } = tile.getBoundingClientRect();
    return document.elementFromPoint(x + width / 2, y + height - 2) === tile;
  };
  assert(await person.card(2).getByLabel("Picture 51").evaluate(isOnTop));
}, onBoth);

visit("on the smallest phone, names look editable, and pads and buttons are large", async (person) => {
  const { page } = person;
  await page.setViewportSize({ width: 320, height: 568 });
  await person.card(0).getByLabel("Class name").fill("W".repeat(60));
  await person.teach(0, LINE);
  await person.teach(1, POLE);
  await person.train(20);
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 320);
  for (const pad of await page.locator(".pad").all()) assert((await pad.boundingBox()).width >= 256);
  for (const button of await page.getByRole("button").all()) assert((await button.boundingBox()).height >= 44);
  const look = await person.card(1).getByLabel("Class name").evaluate((name) => ({ ...getComputedStyle(name) }));
  assert(!look.borderColor.startsWith("rgba") && look.backgroundImage !== "none");
}, onPhone);
