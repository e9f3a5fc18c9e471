/** Trains the net, keeps it, and asks it about a picture. */

import type { Backend } from "onnx-poolgrad";
import { filled, type Group, groups } from "./classes.js";
import { messageOf } from "./dom.js";
import { withNet } from "./link.js";
import { MOST_CLASSES, STEPS } from "./net.js";
import { hint, notify } from "./notices.js";
import { changeNet, kept, newId, type Training } from "./store.js";
import type { Explanation } from "./worker.js";

const SAVE_EVERY_MS = 2000;
const ANSWER_EVERY_STEPS = 25;
const UNTRAINED: Training = { classes: [], losses: [], crops: true };

interface Run {
  net: Training;
  /** The step to end at. */
  goal: number;
  hasBegun: boolean;
}

const idsOf = (items: { id: string }[]) => items.map(({ id }) => id);
const picturesOf = (all: Group[]) => all.flatMap(({ pictures }) => idsOf(pictures));

/** A stored net that names no pictures is taken to have learnt from the present ones, so that later changes show. */
export async function notePictures(): Promise<void> {
  const net = kept.training;
  if (net && !net.pictures) await changeNet(net, { training: { ...net, pictures: picturesOf(filled()) } });
}

export class Coach {
  backend: Backend = "wasm";
  run: Run | undefined;
  fault: string | undefined;
  /** The chances are by the id of their class. */
  answer: (Explanation & { ids: string[] }) | undefined;
  isAnswering = false;
  #isAnswerOld = false;

  constructor(
    private readonly question: () => ImageData | undefined,
    private readonly show: () => void,
  ) {}

  get net(): Training {
    return this.run?.net ?? kept.training ?? UNTRAINED;
  }

  /** The classes that the net has learnt and that are still there, by its output. It takes two to choose. */
  get known(): Map<number, Group> {
    const ids = this.net.losses.length ? idsOf(this.net.classes) : [];
    const known = groups().flatMap((group) => (ids.includes(group.item.id) ? [group] : []));
    return new Map(known.length < 2 ? [] : known.map((group) => [ids.indexOf(group.item.id), group]));
  }

  /** What is no longer as the net learnt it. */
  get changed(): "classes" | "pictures" | undefined {
    const [{ classes, pictures }, now] = [this.net, filled()];
    if (`${idsOf(classes)}` !== `${idsOf(now.map(({ item }) => item))}`) return "classes";
    return `${pictures}` !== `${picturesOf(now)}` ? "pictures" : undefined;
  }

  /** Loads the net if need be, and answers for the latest picture only, however fast it changes. */
  async refresh(): Promise<void> {
    this.#isAnswerOld = true;
    if (this.isAnswering) return this.show();
    this.isAnswering = true;
    while (this.#isAnswerOld && !this.fault) {
      this.#isAnswerOld = false;
      this.show();
      const [image, known] = [this.question(), this.known];
      const ids = [...known.values()].map(({ item }) => item.id);
      this.answer = await withNet(this.backend, this.net, async (learner) =>
        image && known.size ? { ...(await learner.explain(image, [...known.keys()])), ids } : undefined,
      ).catch((fault) => this.#fail(fault));
    }
    this.isAnswering = false;
    this.show();
  }

  retry(): void {
    this.fault = undefined;
    this.refresh();
  }

  async train(): Promise<void> {
    const all = filled();
    if (all.length < 2) return hint("Give at least two classes a picture each, or use the sample sketches.");
    if (all.length > MOST_CLASSES) return hint(`The net has room for ${MOST_CLASSES} classes. Remove some first.`);
    const from = this.changed ? UNTRAINED : this.net;
    const classes = all.map(({ item }) => item);
    const net = { ...from, run: newId(), classes, pictures: picturesOf(all), losses: [...from.losses] };
    const run = { net, goal: net.losses.length + STEPS, hasBegun: false };
    this.run = run;
    hint();
    this.retry();
    await this.#take(run, all).catch((fault) => this.#fail(fault));
    if (this.run === run) this.run = undefined;
    this.refresh();
  }

  stop(): void {
    if (!this.run) return;
    this.run.goal = 0;
    // The runtime may be long in coming, and there is nothing to save yet.
    if (!this.run.hasBegun) this.run = undefined;
    this.show();
  }

  /** Puts another net, or none, in place of the present one, which can be brought back. */
  async replace(training?: Training): Promise<void> {
    await this.#store(kept.training, { training, earlier: kept.training });
    this.retry();
  }

  /** Nothing, if that failed. */
  model(): Promise<Uint8Array<ArrayBuffer> | undefined> {
    const outputs = new Map([...this.known].map(([output, { label }]) => [output, label]));
    return withNet(this.backend, this.net, (learner) => learner.model(outputs)).catch((fault) => this.#fail(fault));
  }

  async #take(run: Run, all: Group[]): Promise<void> {
    const [{ net }, { backend }, images] = [run, this, all.map(({ pictures }) => pictures.map(({ image }) => image))];
    let stored = kept.training;
    await withNet(backend, net, (learner) => learner.study(images));
    let savedAt = performance.now();
    const isOver = () => net.losses.length >= run.goal;
    for (let isLast = isOver(); !isLast; ) {
      run.hasBegun = true;
      await withNet(backend, net, async (learner) => net.losses.push(await learner.step(net.losses.length)));
      isLast = isOver();
      if (isLast || performance.now() - savedAt > SAVE_EVERY_MS) {
        const replaced = !net.state && !net.checkpoint && stored && { earlier: stored };
        net.state = await withNet(backend, net, (learner) => learner.state());
        const training = { ...net, checkpoint: undefined, losses: [...net.losses] };
        if (!(await this.#store(stored, { training, ...replaced }))) return;
        [stored, savedAt] = [training, performance.now()];
      }
      if (net.losses.length % ANSWER_EVERY_STEPS === 1) this.refresh();
      else this.show();
    }
  }

  async #store(...order: Parameters<typeof changeNet>): Promise<boolean> {
    const isStored = await changeNet(...order);
    if (!isStored) notify("Another tab has just changed the net, so this tab has stopped and shows that one.");
    return isStored;
  }

  /** The first fault is the cause. */
  #fail(fault: unknown): undefined {
    this.fault ??= messageOf(fault);
    this.show();
  }
}
