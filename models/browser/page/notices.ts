/** Messages at the foot of the window. */

import { html, nothing, render } from "lit-html";
import { find } from "./dom.js";

const problems = new Set<string>();
const removals: { text: string; undo: () => void }[] = [];
let advice = "";
let offersUndo = false;

/** Shows a problem, beside the others, until it is dismissed. */
export function notify(text: string): void {
  problems.add(text);
  show();
}

/** Says what to do first. With no text, takes that back. */
export function hint(text = ""): void {
  advice = text;
  show();
}

export function offerUndo(text: string, undo: () => void): void {
  removals.push({ text, undo });
  offersUndo = true;
  hint();
}

export function undo(): void {
  removals.pop()?.undo();
  show();
}

function dismiss(): void {
  problems.clear();
  offersUndo = false;
  hint();
}

function show(): void {
  const removal = offersUndo ? removals.at(-1) : undefined;
  const lines = [advice, removal?.text, ...[...problems].reverse()].filter(Boolean);
  find("#notice").hidden = !lines.length;
  render(
    html`<div role="alert">${lines.map((line) => html`<p>${line}</p>`)}</div>
      ${removal ? html`<button type="button" @click=${undo}>Undo</button>` : nothing}
      <button type="button" @click=${dismiss}>Dismiss</button>`,
    find("#notice"),
  );
}
