// One sender's side of natter's protocol. All of the NATS code is here, and none of the DOM.

import { errors, wsconnect } from "./vendor/nats-core.js";
import { Transcript } from "./transcript.js";

const HISTORY_ENTRIES = 200;
const MAX_UNANSWERED = 32;
const RETRY_MS = 1000;
const SILENCE_MS = 2000;
const TOO_LARGE = "The message is too large.";

/** The sender ID as it stands in a subject. */
export function toToken(sender) {
  const escape = (character) => `%${character.charCodeAt(0).toString(16).toUpperCase()}`;
  return encodeURIComponent(sender).replace(/[!'()*.~]/g, escape);
}

export class Chat {
  transcript = new Transcript();
  /** "connecting", "ready", "unserved" (NATS is there, but no replica answers), "failing", "offline" or "closed". */
  status = "connecting";
  /** Why it is "failing". */
  reason = "";
  /** Messages and commands by ID. They are kept in `storage` until their reply, and so outlast a reload. */
  unanswered;

  #nats;
  #subject;
  #storage;
  #onChange;
  #stored = new Set(); // the IDs for which JetStream has given a receipt on this connection
  #stale = true; // whether events may have been missed
  #syncing = false;
  #silence;

  constructor({ sender, prefix, storage, onChange }) {
    this.#subject = (kind) => `${prefix}.${kind}.${toToken(sender)}`;
    this.#storage = storage;
    this.#onChange = onChange;
    this.unanswered = new Map(parse(storage.getItem(this.#subject("chat"))));
  }

  get busy() {
    return this.transcript.running || this.unanswered.size > 0;
  }

  /** The size of the largest NATS message, in bytes. */
  get maxPayload() {
    return this.#nats?.info?.max_payload ?? 1 << 20;
  }

  /** Runs for as long as the connection can be kept. `options` are those of `wsconnect`. */
  async run(options) {
    const patience = { waitOnFirstConnect: true, maxReconnectAttempts: -1, reconnectTimeWait: RETRY_MS };
    try {
      this.#nats = await wsconnect({ ...patience, pingInterval: 10_000, ...options });
      // Callbacks, unlike iterators, keep the order among the three subscriptions.
      this.#listen(this.#subject("delta"), (event) => this.#onEvent(event));
      this.#listen(`${this.#subject("event")}.*`, (event) => this.#onEvent(event));
      this.#listen(this.#subject("reply"), (reply) => this.#onReply(reply));
      this.#catchUp();
      for await (const { type } of this.#nats.status()) {
        if (type === "disconnect") this.#setStatus("offline");
        if (type === "reconnect") this.#onReconnect();
      }
    } finally {
      this.#setStatus("closed");
    }
  }

  /** Sends a message or a command, now or as soon as it can. Throws if it cannot be kept. */
  send(fields) {
    const input = { id: crypto.randomUUID(), ...fields };
    if (!this.#fits(input)) throw new Error(TOO_LARGE);
    if (this.unanswered.size >= MAX_UNANSWERED && !input.type) throw new Error("Too many messages are waiting.");
    this.#keep([...this.unanswered, [input.id, input]]);
    this.#sync();
    this.#changed();
  }

  #fits(input) {
    return new Blob([JSON.stringify(input)]).size <= this.maxPayload;
  }

  #listen(subject, handle) {
    const callback = (error, message) => {
      const body = error ? null : parse(message.string());
      if (!body) return;
      handle(body);
      this.#changed();
    };
    this.#nats.subscribe(subject, { callback });
  }

  #onEvent(event) {
    this.transcript.apply(event);
    // A crash can drop events, and a reset or a move leads to another branch.
    if (event.resumed || event.type === "session_tree") this.#catchUp();
  }

  #onReply(reply) {
    const ids = Array.isArray(reply.in_reply_to) ? reply.in_reply_to : [];
    this.#settle(ids, reply);
    if (reply.kind === "answer" && !this.transcript.sawEndOf(ids)) this.#catchUp();
  }

  #onReconnect() {
    this.#stored.clear(); // a copy starts nothing, but fetches a reply that was missed
    this.transcript.draft = null;
    this.#setStatus("connecting");
    this.#catchUp();
  }

  /** A reply that comes again finds nothing left to settle. */
  #settle(ids, reply) {
    const inputs = ids.flatMap((id) => this.unanswered.get(id) ?? []);
    if (inputs.length === 0) return;
    this.#keep([...this.unanswered].filter(([id]) => !ids.includes(id)));
    for (const id of ids) this.#stored.delete(id);
    this.transcript.noteOutcome(inputs, reply);
  }

  #keep(unanswered) {
    this.#storage.setItem(this.#subject("chat"), JSON.stringify(unanswered));
    this.unanswered = new Map(unanswered);
  }

  #catchUp() {
    this.#stale = true;
    this.#sync();
  }

  get #online() {
    return Boolean(this.#nats) && !["offline", "closed"].includes(this.status);
  }

  /** The one place that makes requests, one at a time, so that inputs stay in order through any retry. */
  async #sync() {
    if (this.#syncing) return;
    this.#syncing = true;
    while (this.#online) {
      const input = [...this.unanswered.values()].find(({ id }) => !this.#stored.has(id));
      if (!input && !this.#stale) break;
      try {
        await (input ? this.#store(input) : this.#load());
      } catch (error) {
        this.#stale = true;
        if (!this.#online) break;
        this.#setStatus(error.cause instanceof errors.NoRespondersError ? "unserved" : "failing", error.message);
        await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
      }
    }
    this.#syncing = false;
  }

  async #store(input) {
    // JetStream gives the receipt, so no replica needs to be up.
    const { error } = this.#fits(input) ? await this.#request("chat", input) : { error: { description: TOO_LARGE } };
    if (error) {
      const failure = { code: "not_sent", message: error.description };
      this.#settle([input.id], { status: "error", error: failure, timestamp: new Date().toISOString() });
      this.#changed();
    } else if (this.unanswered.has(input.id)) {
      this.#stored.add(input.id);
    }
  }

  async #load() {
    this.#stale = false;
    await this.transcript.load(async () => [await this.#history(), await this.#ask("state", {})]);
    this.#setStatus("ready");
  }

  /** Photos make for short pages, so it may take several. */
  async #history() {
    const entries = [];
    for (let more = true; more && entries.length < HISTORY_ENTRIES; ) {
      const page = await this.#ask("history", entries.length ? { before: entries[0].id } : { latest: true });
      entries.unshift(...page.entries);
      more = page.has_more;
    }
    return entries;
  }

  async #ask(verb, body) {
    const answer = await this.#request(`api.${verb}`, body);
    if (answer.error) throw new Error(answer.error.message);
    return answer;
  }

  async #request(kind, body) {
    const answer = await this.#nats.request(this.#subject(kind), JSON.stringify(body), { timeout: 5000 });
    return JSON.parse(answer.string(), exactly);
  }

  #setStatus(status, reason = "") {
    Object.assign(this, { status, reason });
    this.#onChange();
  }

  /** When an answer falls silent, looks once at how things stand. That is how a dead replica is noticed. */
  #changed() {
    clearTimeout(this.#silence);
    this.#silence = setTimeout(() => this.busy && this.#catchUp(), SILENCE_MS);
    this.#onChange();
  }
}

/** Keeps the digits of an integer that a Number would round, such as an account's ID in a call to approve. */
function exactly(_, value, context) {
  return context && Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(context.source) : value;
}

function parse(text) {
  try {
    return JSON.parse(text, exactly);
  } catch {
    return null;
  }
}
