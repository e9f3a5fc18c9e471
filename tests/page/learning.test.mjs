// The samples' net on shapes that it never saw. Each run trains with other random numbers.
import assert from "node:assert/strict";
import { NAMES, seeded, shape } from "./shapes.mjs";
import { visit } from "./visitor.mjs";

const RUNS = Number(process.env.PAGE_RUNS ?? 4);
const EACH = 30;

const mean = (values) => values.reduce((sum, value) => sum + value) / values.length;

for (let run = 1; run <= RUNS; run++) {
  const check = async (person) => {
    await person.withSamples();
    const [random, first, right] = [seeded(run), (await person.shown()).losses, {}];
    for (const name of NAMES) {
      right[name] = 0;
      for (let at = 0; at < EACH; at++) {
        const size = 1 / 3 + ((2 / 3) * at) / (EACH - 1);
        const verdict = await person.ask(...shape(name, random, size));
        if (verdict.includes(name)) right[name]++;
        else await person.shoot(`missed-${run}-${name}-${at}`);
      }
    }
    await person.train();
    const more = (await person.shown()).losses.slice(first.length);
    const figures = { right, start: first[0], end: mean(first.slice(-50)), more: mean(more), worst: Math.max(...more) };
    console.log(JSON.stringify(figures));
    for (const name of NAMES) assert(right[name] >= 0.95 * EACH, name);
    assert.equal(more.length, first.length);
    assert(figures.worst < figures.start && figures.more < figures.end + 0.01);
  };
  visit(`run ${run}: new shapes get their class, and more training keeps the loss down`, check, {
    on: [run % 2 ? "desktop" : "phone"],
  });
}
