// Clicks Train in headless Chromium and prints what the page then shows: drive_page.mjs URL BROWSER SCREENSHOT
import { createRequire } from "node:module";

const { chromium } = createRequire(`${process.env.ONNXRUNTIME_WEB_PREFIX}/`)("playwright-core");
const [url, executablePath, screenshot] = process.argv.slice(2);

const browser = await chromium.launch({ executablePath, args: ["--disable-gpu", "--disable-quic"] });
try {
  const page = await browser.newPage({ viewport: { width: 720, height: 600 } });
  const errors = [];
  const requests = [];
  page.on("pageerror", (error) => errors.push(error.message));
  page.on("request", (request) => requests.push(request.url()));
  await page.goto(url);
  await page.click("#train");
  await page.waitForSelector("[data-state=done], [data-state=failed]", { timeout: 300_000 });
  await page.screenshot({ path: screenshot, fullPage: true });
  const shown = await page.evaluate(() => ({
    status: document.getElementById("status").textContent,
    heights: [...document.getElementById("curve").points].map((point) => point.y),
    names: [...document.querySelectorAll("#weights td:first-child")].map((cell) => cell.textContent),
    elementsInCells: document.querySelectorAll("td *").length,
  }));
  console.log(JSON.stringify({ ...shown, errors, requests }));
} finally {
  await browser.close();
}
