// A person at the page that PAGE_URL names, with a mouse and keys or with a phone.
import assert from "node:assert/strict";
import { writeFile } from "node:fs/promises";
import { after, test } from "node:test";
import { launch } from "../javascript/chromium.mjs";

export const { PAGE_URL: url, PAGE_FOLDER: folder } = process.env;
export const LINE = [[0.15, 0.4], [0.85, 0.45]];
export const POLE = [[0.5, 0.15], [0.53, 0.85]];

const DEVICES = {
  desktop: { viewport: { width: 1100, height: 900 } },
  phone: { viewport: { width: 360, height: 640 }, deviceScaleFactor: 2, hasTouch: true, isMobile: true },
};

const browser = await launch();
after(() => browser.close());

/** A test in a fresh profile. No script may throw, and no request may leave the page's server. */
export function visit(name, run, { on = ["desktop"], before } = {}) {
  for (const device of on) {
    test(`${name} (${device})`, async () => {
      const [context, faults] = [await browser.newContext(DEVICES[device]), []];
      context.setDefaultTimeout(Number(process.env.PAGE_TIMEOUT ?? 600_000));
      context.on("weberror", (fault) => faults.push(fault.error().message));
      context.on("console", (line) => /Content.Security.Policy/i.test(line.text()) && faults.push(line.text()));
      context.on("request", (sent) => {
        const isOwn = [url, "blob:", "data:"].some((start) => sent.url().startsWith(start));
        if (!isOwn || sent.method() !== "GET") faults.push(sent.url());
      });
      try {
        await before?.(context);
        await run(await new Visitor(context, device).open());
        assert.deepEqual(faults, []);
      } finally {
        await context.close();
      }
    });
  }
}

export const onBoth = { on: Object.keys(DEVICES) };
export const onPhone = { on: ["phone"] };

class Visitor {
  dialogs = [];
  agrees = true;

  constructor(context, device) {
    Object.assign(this, { context, device });
  }

  async open() {
    this.page = await this.context.newPage();
    this.page.on("dialog", (box) => this.dialogs.push(box.message()) && (this.agrees ? box.accept() : box.dismiss()));
    this.devtools = await this.context.newCDPSession(this.page);
    await this.page.goto(url);
    await this.page.waitForSelector("#try[aria-busy]");
    return this;
  }

  newTab = () => new Visitor(this.context, this.device).open();
  button = (name) => this.page.getByRole("button", { name, exact: true });
  card = (index) => this.page.locator(".class").nth(index);
  text = (selector) => this.page.locator(selector).textContent();
  sees = (selector, hasText) => this.page.locator(selector, { hasText }).waitFor();
  steps = () => this.page.evaluate(() => document.querySelector("#losses").points.length);
  touch = (type, ...touchPoints) => this.devtools.send("Input.dispatchTouchEvent", { type, touchPoints });

  async shoot(name) {
    await this.page.evaluate(() => scrollTo(0, 0));
    await this.page.screenshot({ path: `${folder}/${name}-${this.device}.png`, fullPage: true });
  }

  press(control) {
    const target = typeof control === "string" ? this.button(control) : control;
    return this.device === "phone" ? target.tap() : target.click();
  }

  /** Both land on one spot, whatever is there by the second. */
  async pressTwice(control) {
    const [spot] = await this.spots(control, [[0.5, 0.5]]);
    if (this.device !== "phone") return this.page.mouse.dblclick(spot.x, spot.y);
    for (const _ of [1, 2]) await this.page.touchscreen.tap(spot.x, spot.y);
  }

  async hold(key) {
    for (let repeats = 0; repeats < 12; repeats++) await this.page.keyboard.down(key);
    await this.page.keyboard.up(key);
  }

  /** Reaches a control with Tab alone, and presses keys there. */
  async byKeyboard(control, ...keys) {
    for (let tabs = 0; !(await control.evaluate((element) => element === document.activeElement)); tabs++) {
      assert(tabs < 80, `Tab never reaches ${control}`);
      await this.page.keyboard.press("Tab");
    }
    for (const key of keys) await this.page.keyboard.press(key);
  }

  /** Places in the window, for shares of an element's width and height. */
  async spots(element, points) {
    await element.evaluate((each) => each.scrollIntoView({ block: "center" }));
    const { x, y, width, height } = await element.boundingBox();
    return points.map(([right, down]) => ({ x: x + right * width, y: y + down * height }));
  }

  async draw(pad, ...strokes) {
    for (const stroke of strokes) {
      const [first, ...rest] = await this.spots(this.page.locator(`#${pad}-pad canvas`), stroke);
      const mouse = (type, spot) =>
        this.devtools.send("Input.dispatchMouseEvent", { type, ...spot, button: "left", buttons: 1, clickCount: 1 });
      // Not waiting for each move makes the stroke as fast as a hand's.
      await Promise.all(
        this.device === "phone"
          ? [this.touch("touchStart", first), ...rest.map((spot) => this.touch("touchMove", spot)), this.touch("touchEnd")]
          : [mouse("mousePressed", first), ...rest.map((spot) => mouse("mouseMoved", spot)), mouse("mouseReleased", rest.at(-1))],
      );
    }
  }

  async teach(index, ...strokes) {
    await this.draw("teach", ...strokes);
    await this.press(this.card(index).locator(".add-drawing"));
  }

  async settled() {
    await this.page.waitForSelector("body:has([data-state=ready], [data-state=failed]):has(#try[aria-busy=false])");
    assert.equal(await this.page.locator("[data-state=failed]").count(), 0, await this.text("#status"));
  }

  /** With `steps`, stops after about so many more. */
  async train(steps) {
    const before = (await this.text("#train")) === "Train more" ? await this.steps() : 0;
    await this.press(this.page.locator("#train"));
    if (steps) {
      const isFarEnough = (count) =>
        document.querySelector("#losses").points.length >= count || document.querySelector("[data-state=failed]");
      await this.page.waitForFunction(isFarEnough, before + steps, { polling: 20 });
      await this.button("Stop").press("Enter");
    }
    await this.settled();
  }

  async withSamples(steps) {
    await this.press("Use sample sketches");
    await this.train(steps);
  }

  async ask(...strokes) {
    await this.page.locator("#try-pad .clear").dispatchEvent("click");
    await this.draw("try", ...strokes);
    await this.settled();
    return this.text("#verdict");
  }

  async reload() {
    // A transaction waits for the writes before it.
    await this.page.evaluate(
      () =>
        new Promise((done) => {
          indexedDB.open("onnx-poolgrad-page").onsuccess = ({ target }) => {
            target.result.transaction("kept").objectStore("kept").count().onsuccess = () => done();
          };
        }),
    );
    await this.page.reload();
    await this.settled();
  }

  /** Keeps the model, the second pad and the page's answer, for test_browser_page.py to compare. */
  async download(name) {
    const [file] = await Promise.all([this.page.waitForEvent("download"), this.press("Download model")]);
    await file.saveAs(`${folder}/${name}.onnx`);
    const pad = await this.page.locator("#try-pad canvas").evaluate((canvas) => canvas.toDataURL());
    await writeFile(`${folder}/${name}.png`, Buffer.from(pad.split(",")[1], "base64"));
    await writeFile(`${folder}/${name}.json`, JSON.stringify((await this.shown()).chances));
  }

  shown() {
    return this.page.evaluate(() => {
      const all = (selector, read) => [...document.querySelectorAll(selector)].map(read);
      const [highest, status, verdict] = ["#highest", "#status", "#verdict"].map((id) => all(id, (e) => e.textContent)[0]);
      return {
        classes: all(".class", (card) => [card.querySelector(".name").value, card.querySelectorAll("canvas").length]),
        losses: [...document.querySelector("#losses").points].map(({ y }) => (1 - y) * highest),
        chances: all("#chances li", (row) => [...row.querySelectorAll("span")].map((cell) => cell.textContent)),
        status,
        verdict,
      };
    });
  }

  counts = async () => (await this.shown()).classes.map(([, count]) => count);

  /** How dark a canvas is, from 0 to 255, at shares of its side. */
  inkAt(canvas, ...points) {
    const read = (each, points) =>
      points.map(([x, y]) => 255 - each.getContext("2d").getImageData(x * each.width, y * each.height, 1, 1).data[1]);
    return canvas.evaluate(read, points);
  }
}
