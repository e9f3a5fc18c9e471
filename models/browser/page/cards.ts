/** Shows each class as a card. */

import { html, render } from "lit-html";
import { guard } from "lit-html/directives/guard.js";
import { live } from "lit-html/directives/live.js";
import { ref } from "lit-html/directives/ref.js";
import { repeat } from "lit-html/directives/repeat.js";
import { addFiles, addPictures, FULL, type Group, groups, removeClass, removePicture } from "./classes.js";
import { counted, find, single } from "./dom.js";
import { onFiles } from "./files.js";
import { hint } from "./notices.js";
import type { Pad } from "./pad.js";
import { change, type Picture } from "./store.js";

const newest = new Map<string, string>();
let selected: string | undefined;

/** Calls `setUp` with the element, when that is made. */
const once = <T extends Element>(setUp: (element: T) => void) =>
  guard([], () => ref((element) => element && setUp(element as T)));
const stripOf = ({ item }: Group) => find(`[data-class="${item.id}"] .pictures`);

export function showCards(pad: Pad): void {
  const all = groups();
  render(
    repeat(
      all,
      ({ item }) => item.id,
      (group) => card(group, pad),
    ),
    find("#classes"),
  );
  for (const group of all) {
    const last = group.pictures.at(-1)?.id ?? "";
    if (last > (newest.get(group.item.id) ?? "")) stripOf(group).scrollTo(0, 0);
    newest.set(group.item.id, last);
  }
}

function card(group: Group, pad: Pad) {
  const { item, label, colour, pictures } = group;
  const chosen = pictures.find(({ id }) => id === selected);
  const reveal = () => stripOf(group)?.parentElement?.scrollIntoView({ block: "nearest" });
  const rename = ({ target }: Event) =>
    change({ [`class/${item.id}`]: { ...item, name: (target as HTMLInputElement).value } });
  const addDrawing = ({ detail }: MouseEvent) => {
    const image = pad.picture();
    if (!image) return detail < 2 && hint("Draw something on the pad first.");
    if (!addPictures(item.id, [image])) return hint(FULL);
    pad.clear();
    reveal();
  };
  const takeFiles = (root: Element) => onFiles(root, (files) => addFiles(item.id, files).then(reveal));
  const remove = () => {
    if (pictures.length && !confirm(`Remove “${label}” and its ${counted(pictures.length, "picture")}?`)) return;
    removeClass(group);
    find("#add-class").focus({ preventScroll: true });
  };
  const tiles = repeat(
    pictures.toReversed(),
    ({ id }) => id,
    (picture, at) => tile(group, picture, pictures.length - at, pad),
  );
  return html`<li class="class" data-class=${item.id} .style=${`--hue: ${colour}`} ${once(takeFiles)}>
    <input class="name" aria-label="Class name" placeholder="Name this class" maxlength="60" autocomplete="off"
      .value=${live(item.name)} @input=${rename} />
    <p class="row">
      <button type="button" class="add-drawing" aria-label="Add drawing to ${label}" @click=${addDrawing}>
        Add drawing
      </button>
      <label class="button">
        Add images…<input type="file" accept="image/*" multiple aria-label="Add images to ${label}" />
      </label>
    </p>
    <div class="pictures" role="radiogroup" aria-label="Pictures of ${label}">${tiles}</div>
    <p class="tally">
      <span class="count" role="status">${counted(pictures.length, "picture")}</span>
      <span ?hidden=${!!chosen}>${pictures.length ? "Select one to remove it." : "Add drawings or images."}</span>
      <button type="button" ?hidden=${!chosen} @click=${() => chosen && discard(group, chosen)}>
        Remove picture
      </button>
    </p>
    <button type="button" class="remove" aria-label="Remove ${label}" title="Remove this class" @click=${single(remove)}>
      ×
    </button>
  </li>`;
}

/** Radio buttons are one tab stop for the whole class, and the arrow keys move among them. */
function tile(group: Group, picture: Picture, number: number, pad: Pad) {
  const { id, image } = picture;
  const select = () => {
    selected = id;
    showCards(pad);
  };
  const onKey = ({ key, repeat }: KeyboardEvent) => {
    if (!repeat && (key === "Delete" || key === "Backspace")) discard(group, picture);
  };
  const paint = (canvas: HTMLCanvasElement) =>
    Object.assign(canvas, { width: image.width, height: image.height }).getContext("2d")?.putImageData(image, 0, 0);
  return html`<label>
    <input type="radio" name=${group.item.id} aria-label="Picture ${number}" .checked=${live(id === selected)}
      @change=${select} @keydown=${onKey} />
    <canvas ${once(paint)}></canvas>
  </label>`;
}

/** Nothing is selected afterwards, so that a second press removes nothing. The focus stays near. */
function discard(group: Group, picture: Picture): void {
  const [strip, at] = [stripOf(group), group.pictures.toReversed().indexOf(picture)];
  selected = undefined;
  removePicture(group, picture);
  const left = [...strip.querySelectorAll("input")];
  (left[at] ?? left.at(-1) ?? find(".add-drawing", strip.parentElement ?? document))?.focus({ preventScroll: true });
}
