// Does each of the page's jobs as a person would, and prints what it saw: drive_page.mjs URL BACKEND STEPS FOLDER
// FOLDER holds the images to add, and gets the download and the screenshots.
import { readFile } from "node:fs/promises";
import { launch } from "../javascript/chromium.mjs";

const [url, backend, steps, folder] = process.argv.slice(2);
const MARKUP = "<img src=x onerror=alert(1)>";

const browser = await launch();
const page = await browser.newPage({ viewport: { width: 1100, height: 800 } });
const seen = { errors: [], requests: [], dialogs: [] };
page.setDefaultTimeout(900_000);
page.on("pageerror", (error) => seen.errors.push(error.message));
page.on("console", (message) => message.type() === "error" && seen.errors.push(message.text()));
page.on("dialog", (dialog) => seen.dialogs.push(dialog.message()) && dialog.accept());
page.context().on("request", (request) => seen.requests.push(`${request.method()} ${request.url()}`));

const button = (name) => page.getByRole("button", { name, exact: true });
const text = (selector) => page.locator(selector).textContent();
const shoot = (name) => page.screenshot({ path: `${folder}/${name}.png`, fullPage: true });

async function settled() {
  await page.waitForSelector("#status:is([data-state=ready], [data-state=failed])");
  if (await page.locator("[data-state=failed]").count()) throw new Error(await text("#status"));
  await page.waitForSelector("#try[aria-busy=false]");
}

/** Reaches a control with Tab alone, and presses keys there. */
async function byKeyboard(control, ...keys) {
  for (let tabs = 0; !(await control.evaluate((element) => element === document.activeElement)); tabs++) {
    if (tabs > 200) throw new Error(`Tab never reaches ${control}`);
    await page.keyboard.press("Tab");
  }
  for (const key of keys) await page.keyboard.press(key);
}

async function draw(pad, points) {
  await page.locator(`${pad} canvas`).scrollIntoViewIfNeeded();
  const { x, y, width } = await page.locator(`${pad} canvas`).boundingBox();
  for (const [index, [right, down]] of points.entries()) {
    await page.mouse.move(x + right * width, y + down * width);
    if (!index) await page.mouse.down();
  }
  await page.mouse.up();
}

async function drop(target, names) {
  const files = await Promise.all(names.map(async (name) => [name, [...(await readFile(`${folder}/${name}`))]]));
  const dataTransfer = await page.evaluateHandle((files) => {
    const transfer = new DataTransfer();
    for (const [name, bytes] of files) transfer.items.add(new File([new Uint8Array(bytes)], name));
    return transfer;
  }, files);
  await target.dispatchEvent("drop", { dataTransfer });
}

const shown = () =>
  page.evaluate(() => {
    const all = (selector, read) => [...document.querySelectorAll(selector)].map(read);
    const { data } = document.querySelector("#saliency").getContext("2d").getImageData(0, 0, 256, 256);
    const reds = [...data].filter((_, at) => at % 4 === 0);
    return {
      classes: all(".class", (card) => [card.querySelector(".name").value, card.querySelectorAll("canvas").length]),
      heights: [...document.querySelector("#losses").points].map((point) => 1 - point.y),
      status: document.querySelector("#status").textContent,
      verdict: document.querySelector("#verdict").textContent,
      chances: all("#chances li", (row) => Number.parseInt(row.lastChild.textContent, 10)),
      saliencyRange: reds.reduce((a, b) => Math.max(a, b)) - reds.reduce((a, b) => Math.min(a, b)),
      images: document.images.length,
    };
  });

async function teach() {
  await byKeyboard(button("Train"), "Enter");
  seen.tooEarly = await text("#notice p");
  const cards = page.locator(".class");
  await cards.nth(0).getByLabel("Class name").fill(MARKUP);
  for (const height of [0.3, 0.5]) {
    await draw("#teach-pad", [[0.15, height], [0.85, height + 0.03]]);
    await button(`Add drawing to ${MARKUP}`).click();
  }
  await byKeyboard(page.locator("#teach-pad canvas"), "Space", ...Array(6).fill("ArrowLeft"), "Space");
  await byKeyboard(button(`Add drawing to ${MARKUP}`), "Enter");

  await cards.nth(1).getByLabel("Class name").fill("Red");
  await drop(cards.nth(1), ["red0.png", "notes.txt", "red1.jpg"]);
  await page.waitForSelector("#notice:not([hidden])");
  seen.notAnImage = await text("#notice p");
  await byKeyboard(button("Dismiss"), "Enter");

  for (const name of ["Blue", "Spare"]) {
    await byKeyboard(button("Add a class"), "Enter");
    await page.keyboard.type(name);
    await page.getByLabel(`Add images to ${name}`).setInputFiles([0, 1, 1].map((n) => `${folder}/blue${n}.png`));
    await cards.last().locator("canvas").nth(2).waitFor();
  }
  await byKeyboard(button("Remove Spare"), "Enter");
  await byKeyboard(cards.last().getByLabel("Remove this picture").last(), "Enter");
}

async function train() {
  await page.evaluate(() => {
    window.curves = new Set();
    const watch = () => {
      window.curves.add(document.querySelector("#losses").points.length);
      requestAnimationFrame(watch);
    };
    watch();
  });
  await byKeyboard(button("Train"), "Enter");
  await page.waitForSelector("[data-state=training]");
  seen.whileTraining = await text("#status");
  const isDone = (steps) =>
    document.querySelector("#losses").points.length >= steps || document.querySelector("[data-state=failed]");
  await page.waitForFunction(isDone, Number(steps));
  if (Number(steps) < 300) await byKeyboard(button("Stop"), "Enter");
  await settled();
  seen.paintedCurves = await page.evaluate(() => window.curves.size);
}

try {
  await page.goto(url);
  await settled();
  await page.getByLabel("Runs on").selectOption(backend);
  await settled();
  await teach();
  await train();

  await draw("#try-pad", [[0.2, 0.62], [0.8, 0.6]]);
  await settled();
  seen.drawn = await shown();
  await drop(page.locator("#try-pad"), ["new.png"]);
  await page.waitForFunction((old) => document.querySelector("#verdict").textContent !== old, seen.drawn.verdict);
  await settled();
  seen.dropped = await shown();
  await shoot("desktop");

  await page.setViewportSize({ width: 320, height: 640 });
  await page.reload();
  await settled();
  seen.reloaded = await shown();
  seen.phoneWidth = await page.evaluate(() => document.documentElement.scrollWidth);
  await shoot("phone");
  const [download] = await Promise.all([page.waitForEvent("download"), byKeyboard(button("Download model"), "Enter")]);
  await download.saveAs(`${folder}/model.onnx`);

  await byKeyboard(button("Start over"), "Enter");
  await settled();
  await button("Use sample sketches").click();
  seen.afresh = await shown();
  console.log(JSON.stringify(seen));
} finally {
  await browser.close();
}
