// The page loses no work.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { gunzipSync } from "node:zlib";
import { folder, LINE, onBoth, POLE, url, visit } from "./visitor.mjs";

visit("a tap only selects a picture, a double press removes one, and Undo brings it back", async (person) => {
  await person.press("Use sample sketches");
  await person.pressTwice(person.card(0).getByRole("radio").first());
  assert.deepEqual(await person.counts(), [50, 50, 50]);
  await person.pressTwice(person.button("Remove picture"));
  assert.deepEqual(await person.counts(), [49, 50, 50]);
  await person.press("Undo");
  await person.reload();
  assert.deepEqual(await person.counts(), [50, 50, 50]);
}, onBoth);

visit("a held key removes one picture, and each removal can be undone", async (person) => {
  await person.press("Use sample sketches");
  await person.byKeyboard(person.card(0).getByRole("radio").first(), "Space");
  await person.hold("Enter");
  assert.deepEqual(await person.counts(), [50, 50, 50]);
  await person.hold("Delete");
  await person.page.keyboard.press("Space");
  await person.byKeyboard(person.button("Remove picture"));
  await person.hold("Enter");
  assert.deepEqual(await person.counts(), [48, 50, 50]);
  await person.byKeyboard(person.button("Remove Heart"), "Enter");
  assert.deepEqual([await person.counts(), person.dialogs], [[48, 50], ["Remove “Heart” and its 50 pictures?"]]);
  for (const _ of [1, 2, 3]) await person.page.keyboard.press("Control+z");
  assert.deepEqual(await person.counts(), [50, 50, 50]);
});

visit("a double press removes one empty class", async (person) => {
  await person.pressTwice(person.button("Remove Class 1"));
  assert.deepEqual(await person.counts(), [0]);
}, onBoth);

visit("a stroke or a cleared pad can be taken back", async (person) => {
  const pad = person.page.locator("#teach-pad");
  await person.draw("teach", LINE, POLE);
  await person.press(pad.locator(".clear"));
  for (const _ of [1, 2]) await person.press(pad.locator(".undo"));
  const [line, pole] = await person.inkAt(pad.locator("canvas"), LINE[0], POLE[0]);
  assert(line > 200 && pole === 0);
}, onBoth);

visit("Start over asks first, and a replaced net can be brought back", async (person) => {
  await person.withSamples(30);
  await person.ask(LINE);
  const before = await person.shown();
  person.agrees = false;
  await person.press("Start over");
  assert.deepEqual(await person.shown(), before);
  person.agrees = true;
  await person.press("Start over");
  await person.sees("#status", "Ready to train");
  await person.reload();
  assert.deepEqual([await person.counts(), await person.text("#verdict")], [[50, 50, 50], "Train the net first."]);
  const bringBack = async () => {
    await person.press("Bring back the previous net");
    await person.sees("#status", before.status);
    await person.settled();
    assert.deepEqual((await person.shown()).chances, before.chances);
  };
  await bringBack();
  await person.teach(0, POLE);
  await person.press("Train again");
  await person.sees("#status", "Training on");
  await person.settled();
  await bringBack();
}, onBoth);

visit("an older tab goes on from the newer tab's net", async (older) => {
  await older.press("Use sample sketches");
  const newer = await older.newTab();
  await newer.train(40);
  const { losses, status } = await newer.shown();
  await older.sees("#status", status);
  await older.train(10);
  await older.reload();
  assert.deepEqual((await older.shown()).losses.slice(0, losses.length), losses);
});

visit("of two tabs that train at once, one stops and says so", async (first) => {
  await first.press("Use sample sketches");
  const tabs = [first, await first.newTab()];
  await Promise.all(tabs.map((tab) => tab.train()));
  for (const tab of tabs) await tab.sees("#status", "Trained for 400 steps");
  const [one, other] = await Promise.all(tabs.map((tab) => tab.shown()));
  assert.deepEqual(one.losses, other.losses);
  assert.equal((await Promise.all(tabs.map((tab) => tab.page.getByText("Another tab").count()))).sort().join(), "0,1");
});

visit("a tab that hears nothing of the other neither overwrites its net nor loses a drawing", async (deaf) => {
  await deaf.press("Use sample sketches");
  const other = await deaf.newTab();
  await other.page.evaluate(() => {
    BroadcastChannel.prototype.postMessage = () => {};
  });
  await other.train(30);
  await other.press("Remove Heart");
  await deaf.train();
  await deaf.sees("#notice", "Another tab");
  await deaf.teach(1, LINE);
  await deaf.reload();
  const { classes, losses } = await deaf.shown();
  assert.deepEqual(classes, [["Star", 50], ["Spiral", 50], ["Recovered", 1]]);
  assert.deepEqual(losses, (await other.shown()).losses);
});

visit("tabs show each other's changes, and keep their own pads", async (first) => {
  const second = await first.newTab();
  await second.draw("teach", POLE);
  await first.teach(0, LINE);
  await first.press("Remove Class 2");
  await second.card(1).waitFor({ state: "detached" });
  await second.press("Add drawing to Class 1");
  await first.sees(".count", "2 pictures");
});

visit("a wide file is kept whole, and a white shape on a transparent ground shows", async (person) => {
  const inkOf = async (name, ...points) => {
    const before = (await person.counts())[0];
    await person.page.getByLabel("Add images to Class 1").setInputFiles(`${folder}/${name}`);
    await person.card(0).locator("canvas").nth(before).waitFor();
    return (await person.inkAt(person.card(0).locator("canvas").first(), ...points)).map((ink) => ink > 200);
  };
  assert.deepEqual(await inkOf("wide.png", [0.1, 0.5], [0.5, 0.5]), [true, false]);
  assert.deepEqual(await inkOf("tall.png", [0.5, 0.1], [0.5, 0.5]), [true, false]);
  for (const name of ["white-cutout.png", "black-cutout.png"]) {
    assert.deepEqual(await inkOf(name, [0.5, 0.5], [0.05, 0.05]), [true, false]);
  }
});

visit("the samples stay out of a person's class of the same name, and come once", async (person) => {
  await person.card(0).getByLabel("Class name").fill("Star");
  await person.teach(0, LINE);
  for (const _ of [1, 2]) await person.byKeyboard(person.button("Use sample sketches"), "Enter");
  assert.deepEqual((await person.shown()).classes, [["Star", 1], ["Star (sample)", 50], ["Heart", 50], ["Spiral", 50]]);
});

// All that the page had stored before it scaled drawings to their ink, with the answer that it gave.
const stored = JSON.parse(gunzipSync(readFileSync(new URL("stored.json.gz", import.meta.url))));

async function restore(context) {
  const page = await context.newPage();
  await page.route(url, (route) => route.fulfill({ contentType: "text/html", body: "" }));
  await page.goto(url);
  const put = (text) =>
    new Promise((done) => {
      const entries = JSON.parse(text, (_, value) => {
        const bytes = value.bytes && Uint8ClampedArray.from(atob(value.bytes), (letter) => letter.charCodeAt(0));
        return !bytes ? value : value.width ? new ImageData(bytes, value.width) : new Uint8Array(bytes);
      });
      const opening = Object.assign(indexedDB.open("onnx-poolgrad-page"), { onsuccess: () => done() });
      opening.onupgradeneeded = () => {
        const table = opening.result.createObjectStore("kept");
        for (const [key, value] of entries) table.put(value, key);
      };
    });
  await page.evaluate(put, JSON.stringify(stored.entries));
  await page.close();
}

visit("work that an earlier version stored opens whole, and trains on", async (person) => {
  await person.settled();
  const { classes, chances, status } = await person.shown();
  assert.deepEqual(classes, [["Star", 8], ["Cœur <b>", 8], ["Spiral", 8], ["Class 4", 0]]);
  assert.match(status, /Trained for 300 steps/);
  for (const [at, [name, share]] of stored.chances.entries()) {
    assert.equal(chances[at][0], name);
    assert(Math.abs(Number.parseInt(chances[at][1], 10) - Number.parseInt(share, 10)) <= 2, `${chances}`);
  }
  assert((await person.inkAt(person.page.locator("#teach-pad canvas"), LINE[0]))[0] > 200);
  await person.download("stored");
  await person.train();
  const { losses } = await person.shown();
  assert.equal(losses.length, 700);
  assert(Math.max(...losses.slice(300)) < losses[0]);
  await person.teach(0);
  await person.sees("#caveats", "The pictures have changed");
}, { before: restore });
