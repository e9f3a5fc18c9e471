/** Small helpers for the page. Whatever a person typed only ever becomes text. */

export function find<T extends Element = HTMLElement>(selector: string, root: ParentNode = document): T {
  return root.querySelector(selector) as T;
}

export function messageOf(fault: unknown): string {
  return fault instanceof Error ? fault.message : String(fault);
}

export const counted = (count: number, noun: string) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** A screen reader reads a status out whenever it is written. */
export function setText(selector: string, text: string): void {
  if (find(selector).textContent !== text) find(selector).textContent = text;
}

/** A click listener for which a double click or tap is one press. */
export function single(action: () => unknown): (event: MouseEvent) => unknown {
  return ({ detail }) => detail < 2 && action();
}
