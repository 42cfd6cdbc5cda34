// What is known of one thread: its history and state, with live events on top. None of the DOM is here.

import { backOff } from "./api.js";
import { Store } from "./ui.js";

const PAGE_ENTRIES = 60;
const MAX_ENTRIES = 2000;
const SILENCE_MS = 3000;

export class Transcript extends Store {
  loaded = false;
  /** Why it could not be read, while it tries again. */
  problem = null;
  /** As `history` has them, oldest first. */
  entries = [];
  hasEarlier = false;
  /** How runs ended that gave no ordinary answer, by the entry that they follow. */
  endings = {};
  /** `{score, comment?}` by the answer's entry. */
  feedback = {};
  running = false;
  paused = false;
  agent = "default";
  name = null;
  /** Approvals and other calls that wait, by call ID. An approval has no `waits_for`. */
  waits = new Map();
  /** The latest word from each running call, by call ID. */
  progress = new Map();
  /** The text that is being streamed: `{id, text, end}`. */
  draft = null;

  #api;
  #path;
  #isStale = false;
  #isClosed = false;
  #duringLoad = null;
  #silence;

  /** `path` is the route of the thread's state, which has `/history` beneath it. */
  constructor(api, path) {
    super();
    this.#api = api;
    this.#path = path;
  }

  has(messageId) {
    return this.entries.some((entry) => entry.message_id === messageId);
  }

  close() {
    this.#isClosed = true;
  }

  /** Takes an event, a delta or a reply. It may come twice, and does no harm then. */
  apply(event) {
    if (this.#outdates(event)) this.refresh();
    this.#stream(event);
    this.#record(event);
    if (event.type !== "message_update") this.#duringLoad?.push(event);
    this.watch();
    this.update();
  }

  /** If nothing is heard for a while, looks once at how things stand. That is how a dead replica is noticed. */
  watch() {
    clearTimeout(this.#silence);
    this.#silence = setTimeout(() => this.refresh(), SILENCE_MS);
  }

  /** Reads the end of the history and the state again, until that works. */
  async refresh() {
    this.#isStale = true;
    if (this.#duringLoad) return;
    for (let failures = 0; this.#isStale && !this.#isClosed; ) {
      [this.#isStale, this.#duringLoad] = [false, []];
      try {
        const [page, state] = await Promise.all([this.#page("latest=true"), this.#api.request("GET", this.#path)]);
        this.#adopt(page, state);
        for (const event of this.#duringLoad) this.#record(event); // these may be newer than what was read
        if (!this.running || this.#find(this.draft?.id) >= 0) this.draft = null;
        this.update({ loaded: true, problem: null });
      } catch (problem) {
        this.update({ problem });
        this.#isStale = problem.isTemporary;
        await backOff(failures++);
      }
    }
    this.#duringLoad = null;
  }

  async loadEarlier() {
    const first = this.entries[0].id;
    const page = await this.#page(`before=${encodeURIComponent(first)}`);
    if (first !== this.entries[0]?.id) return;
    const endings = { ...this.endings, ...page.endings };
    const feedback = { ...this.feedback, ...page.feedback };
    this.update({ entries: [...page.entries, ...this.entries], hasEarlier: page.has_more, endings, feedback });
  }

  #page(query) {
    return this.#api.request("GET", `${this.#path}/history?${query}&limit=${PAGE_ENTRIES}`);
  }

  #find(entryId) {
    return this.entries.findLastIndex(({ id }) => id === entryId);
  }

  /** What is already shown before the page stays, if the page follows on from it. */
  #adopt(page, state) {
    const first = page.entries[0];
    const start = page.has_more ? Math.max(this.#find(first.id), this.#find(first.parent_id) + 1) : 0;
    const earlier = this.entries.slice(0, start);
    const kept = (byId) => Object.fromEntries(earlier.filter(({ id }) => byId[id]).map(({ id }) => [id, byId[id]]));
    this.entries = [...earlier, ...page.entries];
    this.endings = { ...kept(this.endings), ...page.endings };
    this.feedback = { ...kept(this.feedback), ...page.feedback };
    if (start === 0) this.hasEarlier = page.has_more;
    this.waits = new Map([...state.pending_approvals, ...state.waiting_calls].map((call) => [call.call_id, call]));
    Object.assign(this, { running: state.running, paused: state.paused, agent: state.agent, name: state.name });
  }

  /** Whether the event tells of a change that it does not describe in full. */
  #outdates(event) {
    if (event.resumed || event.cause?.type === "append" || ["session_tree", "agent_update"].includes(event.type)) return true;
    if (event.kind === "answer") return this.running || this.paused !== (event.stop_reason === "paused") || (event.agent ?? this.agent) !== this.agent;
    if (event.kind === "command") return event.status === "ok"; // such as `pause`, or `name` in another tab
    if (event.type === "agent_end") return this.waits.size > 0;
    return event.type?.startsWith("tool_execution_") && this.waits.has(event.call_id);
  }

  #stream({ type, kind, entry_id: id, offset, delta }) {
    if (type === "message_update" && kind === "text" && this.#find(id) < 0) {
      // Deltas are not stored, so after a gap the start is missing until the message ends.
      const follows = this.draft?.id === id && this.draft.end === offset;
      const before = follows ? this.draft.text : offset > 0 ? "… " : "";
      // Offsets count code points, whereas `length` counts UTF-16 units.
      this.draft = { id, text: before + delta, end: offset + [...delta].length };
    } else if (["llm_retry", "agent_start", "agent_end"].includes(type) || (type === "message_end" && id === this.draft?.id)) {
      this.draft = null;
    }
  }

  #record(event) {
    switch (event.type) {
      case "agent_start":
      case "agent_end":
        this.running = event.type === "agent_start";
        return this.progress.clear();
      case "message_end":
        return event.message && this.#add(event);
      case "tool_execution_update":
        return this.progress.set(event.call_id, event.message);
      case "tool_approval_requested":
      case "tool_call_waiting":
        return this.waits.set(event.call_id, event);
      case "tool_approval_resolved":
        return this.waits.delete(event.call_id);
      case undefined:
        return this.#end(event);
    }
  }

  #add({ entry_id: id, message, message_id, timestamp }) {
    if (this.#find(id) >= 0) return;
    const fields = message.role === "custom" ? { ...message, type: "custom_message" } : { type: "message", message };
    this.entries.push({ ...fields, id, message_id, timestamp });
    if (this.entries.length > MAX_ENTRIES) this.hasEarlier = Boolean(this.entries.shift());
  }

  #end(reply) {
    if (reply.result?.score !== undefined) this.feedback[reply.result.entry_id] = reply.result;
    const isKnown = Object.values(this.endings).some(({ run_id }) => run_id === reply.run_id);
    const isUnusual = reply.run_id && reply.stop_reason && reply.stop_reason !== "end_turn";
    if (isUnusual && !isKnown && this.entries.length) this.endings[this.entries.at(-1).id] = reply;
  }
}
