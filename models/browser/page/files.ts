/** Takes files from a person. */

import { find } from "./dom.js";
import { hint } from "./notices.js";

/** Hands over the files that are dropped on `zone`, or picked with the file input inside it. */
export function onFiles(zone: Element, take: (files: File[]) => void): void {
  zone.addEventListener("change", ({ target }) => {
    const input = find<HTMLInputElement>("input[type=file]", zone);
    if (target !== input) return;
    take([...(input.files ?? [])]);
    input.value = "";
  });
  zone.addEventListener("dragover", () => zone.classList.add("dropping"));
  zone.addEventListener("dragleave", () => zone.classList.remove("dropping"));
  zone.addEventListener("drop", (event) => {
    zone.classList.remove("dropping");
    const files = [...((event as DragEvent).dataTransfer?.files ?? [])];
    if (files.length) take(files);
    else hint("Drop image files from this device. A link to an image is not fetched.");
  });
}

// A file that misses its target would otherwise replace the page.
for (const kind of ["dragover", "drop"]) addEventListener(kind, (event) => event.preventDefault());
