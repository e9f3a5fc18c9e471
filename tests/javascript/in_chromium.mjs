// As in_node.mjs, in a bundled page: in_chromium.mjs URL. The page has set window.runSnippet.
import { createInterface } from "node:readline";
import { launch } from "./chromium.mjs";

const browser = await launch();
const page = await browser.newPage();
await page.goto(process.argv[2]);
await page.waitForFunction("window.runSnippet");
for await (const line of createInterface({ input: process.stdin })) {
  console.log(await page.evaluate(([code, args]) => window.runSnippet(code, args), JSON.parse(line)));
}
await browser.close();
