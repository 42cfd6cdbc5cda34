// One thread as an operator watches it: its timeline, and what its sender sees. None of the DOM is here.

import { backOff } from "../shared/api.js";
import { Transcript } from "../shared/transcript.js";
import { Store } from "../shared/ui.js";
import { api, pathOf, query } from "./desk.js";

const MAX_STEPS = 5000;
const PAGES_TO_SEEK = 10;
const DELTAS = ["message_update", "tool_execution_update"];

export class Watch extends Store {
  /** Oldest first, or null until they have been read. */
  steps = null;
  /** The cursor of earlier steps. */
  next = null;
  /** Why the steps could not be read, and why there is no stream of events. */
  problem = null;
  lost = null;

  #path;
  #leaving = new AbortController();
  #isStale = false;
  #reading = null;

  /** It reads back some way to find `focus`, which is the ID of a step or a run. */
  constructor(thread, focus) {
    super();
    this.#path = pathOf(thread);
    this.transcript = new Transcript(api, this.#path);
    this.transcript.addEventListener("change", () => this.update());
    this.ready = this.#read().then(() => focus && this.#seek(focus));
    api.follow(`${this.#path}/events`, {
      signal: this.#leaving.signal,
      onOpen: () => (this.update({ lost: null }), this.refresh()),
      onEvent: (event) => this.#onEvent(event),
      onLost: (lost) => this.update({ lost }),
    });
  }

  close() {
    this.#leaving.abort();
    this.transcript.close();
  }

  refresh() {
    this.transcript.refresh();
    this.#read();
  }

  async loadEarlier() {
    const cursor = this.next;
    const page = await api.request("GET", `${this.#path}/timeline?${query({ cursor })}`);
    if (cursor !== this.next) return;
    const known = new Set(this.steps.map(({ id }) => id));
    this.update({ steps: [...page.steps.filter(({ id }) => !known.has(id)), ...this.steps], next: page.next });
  }

  async #seek(focus) {
    const isThere = () => this.steps.some(({ id, run_id }) => id === focus || run_id === focus);
    for (let pages = 0; pages < PAGES_TO_SEEK && this.next && !isThere(); pages++) await this.loadEarlier().catch(() => {});
  }

  #onEvent(event) {
    this.transcript.apply(event);
    // A helper's steps come only as progress of the call that asked it.
    if (!DELTAS.includes(event.type) || event.tool_name?.startsWith("ask_")) this.#read();
  }

  /** One request at a time, however many events ask for it. Resolves after the first. */
  #read(failures = 0) {
    this.#isStale = true;
    if (this.#leaving.signal.aborted) return;
    return (this.#reading ??= this.#readLatest().finally(() => {
      const hasFailed = this.problem?.isTemporary;
      backOff(hasFailed ? failures : 1).then(() => {
        this.#reading = null;
        if (this.#isStale || hasFailed) this.#read(hasFailed ? failures + 1 : 0);
      });
    }));
  }

  /** The earlier steps stay, if the page follows on from them. */
  async #readLatest() {
    this.#isStale = false;
    try {
      const page = await api.request("GET", `${this.#path}/timeline`);
      const start = page.next ? (this.steps?.findIndex(({ id }) => id === page.steps[0]?.id) ?? -1) : -1;
      const follows = start >= 0 && start < MAX_STEPS;
      const earlier = follows ? this.steps.slice(0, start) : [];
      this.update({ steps: [...earlier, ...page.steps], next: follows ? this.next : page.next, problem: null });
    } catch (problem) {
      this.update({ problem, ...(problem.status === 404 && { steps: null, next: null }) });
    }
  }
}
