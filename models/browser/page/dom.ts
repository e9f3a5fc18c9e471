/** Small helpers for the page. Whatever a person typed only ever becomes text. */

export function find<T extends Element = HTMLElement>(selector: string, root: ParentNode = document): T {
  return root.querySelector(selector) as T;
}

export function fromTemplate(id: string): DocumentFragment {
  return document.importNode(find<HTMLTemplateElement>(`#${id}`).content, true);
}

export function make<K extends keyof HTMLElementTagNameMap>(tag: K, fields: Partial<HTMLElementTagNameMap[K]> = {}) {
  return Object.assign(document.createElement(tag), fields);
}

export function messageOf(fault: unknown): string {
  return fault instanceof Error ? fault.message : String(fault);
}

/** Shows a problem until it is dismissed; with no text, hides the last one. */
export function notify(text = ""): void {
  find("#notice").hidden = !text;
  find("#notice p").textContent = text;
}

/** Hands over the files that are dropped on `zone`, or picked with the file input inside it. */
export function onFiles(zone: HTMLElement, take: (files: File[]) => void): void {
  const input = find<HTMLInputElement>("input[type=file]", zone);
  input.addEventListener("change", () => {
    take([...(input.files ?? [])]);
    input.value = "";
  });
  zone.addEventListener("dragover", () => zone.classList.add("dropping"));
  zone.addEventListener("dragleave", () => zone.classList.remove("dropping"));
  zone.addEventListener("drop", ({ dataTransfer }) => {
    zone.classList.remove("dropping");
    if (dataTransfer?.files.length) take([...dataTransfer.files]);
    else notify("Drop image files from this device. A link to an image is not fetched.");
  });
}
