// What is known of the conversation: its history, with live events on top. Neither NATS nor the DOM is here.

const MAX_ENTRIES = 1000;
const MAX_NOTES = 100;

export class Transcript {
  loaded = false;
  running = false;
  /** Stored messages by entry ID, oldest first: `{message, message_id, timestamp}`. */
  entries = new Map();
  /** Calls that wait for a yes or a no, by call ID. */
  approvals = new Map();
  /** The latest word from each running call, by call ID. */
  progress = new Map();
  /** The text that is being streamed: `{entryId, text, end}`. */
  draft = null;
  /** Outcomes that the history does not keep: `{inputs, reply}`. */
  notes = [];

  #ended = [];
  #sinceLoad = null;

  apply(event) {
    this.#stream(event);
    this.#record(event);
    this.#sinceLoad?.push(event);
  }

  /** Starts over from what `fetch` gives. Events that come meanwhile may be newer, so they are applied again. */
  async load(fetch) {
    this.#sinceLoad = [];
    try {
      const [history, state] = await fetch();
      this.entries = new Map(history.filter(({ type }) => type === "message").map((entry) => [entry.id, entry]));
      this.approvals = new Map(state.pending_approvals.map((call) => [call.call_id, call]));
      this.running = state.running;
      this.loaded = true;
      for (const event of this.#sinceLoad) this.#record(event);
      if (!this.running || this.entries.has(this.draft?.entryId)) this.draft = null;
    } finally {
      this.#sinceLoad = null;
    }
  }

  sawEndOf(messageIds) {
    return messageIds.every((id) => this.#ended.includes(id));
  }

  /** The inputs that are messages and not in the history. */
  missing(inputs) {
    const known = new Set([...this.entries.values()].map((entry) => entry.message_id));
    return inputs.filter(({ id, type }) => !type && !known.has(id));
  }

  noteOutcome(inputs, reply) {
    if (reply.status !== "ok") this.notes = [...this.notes, { inputs, reply }].slice(-MAX_NOTES);
  }

  #stream(event) {
    const { type, entry_id: entryId, offset, delta } = event;
    if (type === "message_update" && event.kind === "text" && !this.entries.has(entryId)) {
      // Deltas are not stored, so after a gap the start is missing until the message ends.
      const follows = this.draft?.entryId === entryId && this.draft.end === offset;
      const before = follows ? this.draft.text : offset > 0 ? "… " : "";
      // Offsets count code points, whereas `length` counts UTF-16 units.
      this.draft = { entryId, text: before + delta, end: offset + [...delta].length };
    } else if (["llm_retry", "agent_start", "agent_end"].includes(type)) {
      this.draft = null;
    } else if (type === "message_end" && entryId === this.draft?.entryId) {
      this.draft = null;
    }
  }

  /** An event may come twice, and does no harm then. */
  #record(event) {
    switch (event.type) {
      case "agent_start":
        this.running = true;
        break;
      case "agent_end":
        this.running = false;
        this.#ended = event.message_ids;
        this.approvals.clear();
        this.progress.clear();
        break;
      case "message_end":
        if (event.message) this.entries.set(event.entry_id, event);
        if (this.entries.size > MAX_ENTRIES) this.entries.delete(this.entries.keys().next().value);
        break;
      case "tool_execution_update":
        this.progress.set(event.call_id, event.message);
        break;
      case "tool_approval_requested":
        this.approvals.set(event.call_id, event);
        break;
      case "tool_approval_resolved":
        this.approvals.delete(event.call_id);
        break;
      case "session_tree":
        this.notes = [];
        break;
    }
  }
}
