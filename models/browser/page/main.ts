/** Ties the page's parts together. */

import type { Backend } from "onnx-poolgrad";
import { showAnswer } from "./answer.js";
import { showCards } from "./cards.js";
import { addClass, addSamples, groups } from "./classes.js";
import { Coach, notePictures } from "./coach.js";
import { find, single } from "./dom.js";
import { undo } from "./notices.js";
import { Pad } from "./pad.js";
import { PAD_SIDE } from "./pictures.js";
import { BACKENDS, showStatus } from "./status.js";
import { change, kept, onChange, recall } from "./store.js";

const [adapter] = await Promise.all([navigator.gpu?.requestAdapter().catch(() => null), recall()]);
// Fixed ids, so that two new tabs make the same two classes.
if (!groups().length) for (const id of ["0-1", "0-2"]) addClass({ id });
await notePictures();

const chooser = find<HTMLSelectElement>("#backend");
const teachPad = new Pad(find("#teach-pad"), "Drawing pad for examples");
const tryPad = new Pad(find("#try-pad"), "Drawing pad for a new picture");
const coach: Coach = new Coach(
  () => tryPad.picture(PAD_SIDE / 2),
  () => {
    showStatus(coach);
    showAnswer(coach);
  },
);

const actions = {
  "add-class": () => {
    const item = addClass();
    if (item) find<HTMLInputElement>(`[data-class="${item.id}"] .name`).select();
  },
  examples: single(() => {
    addSamples();
    find(".class:last-child")?.scrollIntoView({ block: "nearest", behavior: "smooth" });
  }),
  train: () => coach.train(),
  stop: () => coach.stop(),
  retry: () => coach.retry(),
  reset: () => confirm("Forget the trained net? Your pictures stay.") && coach.replace(),
  restore: single(() => coach.replace(kept.earlier)),
  download: single(async () => {
    const model = await coach.model();
    const href = model && URL.createObjectURL(new Blob([model]));
    if (href) Object.assign(document.createElement("a"), { href, download: "model.onnx" }).click();
  }),
};
for (const [id, action] of Object.entries(actions)) {
  // A button that is really disabled would drop the keyboard's focus.
  find(`#${id}`).addEventListener("click", (event) => find(`#${id}`).ariaDisabled !== "true" && action(event));
}

addEventListener("keydown", (event) => {
  // A held Enter would press a button again and again.
  if (event.repeat && event.key === "Enter") event.preventDefault();
  const isTyping = (event.target as Element).matches(".name");
  if ((event.ctrlKey || event.metaKey) && event.key === "z" && !isTyping) undo();
});
chooser.addEventListener("change", () => {
  coach.backend = chooser.value as Backend;
  change({ backend: coach.backend });
  coach.retry();
});
if (adapter) {
  Object.assign(find("option[value=webgpu]"), { disabled: false, textContent: BACKENDS.webgpu });
  chooser.value = coach.backend = kept.backend ?? "wasm";
}

function update(): void {
  showCards(teachPad);
  coach.refresh();
}
onChange(update);
update();
