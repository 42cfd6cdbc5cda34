// One user's chat: their threads, the one that is open, and what they can do. None of the drawing is here.

import { backOff, newId, threadPath } from "../shared/api.js";
import { plainText } from "../shared/markdown.js";
import { describeEnding, textOf } from "../shared/messages.js";
import { Transcript } from "../shared/transcript.js";
import { Store, announce } from "../shared/ui.js";
import { describeWait } from "../shared/waits.js";
import { Outbox } from "./outbox.js";

const THREADS_PAGE = 30;
const MAX_THREADS = 1000;
const TITLE_CHARS = 60;
const LIST_EVENTS = ["agent_start", "tool_approval_requested", "tool_approval_resolved", "tool_call_waiting"];

export class Chat extends Store {
  /** The sender's ID, once the gateway has told it. Until then there is no `thread`, `transcript` or `outbox`. */
  user = null;
  /** Why there is no stream of events, or no list of threads. */
  lost = null;
  unlisted = null;
  threads = [];
  hasMoreThreads = false;
  /** The threads with a reply that has not been looked at. */
  unread = new Set();

  #api;
  #shownThreads = THREADS_PAGE;
  #isListing = false;
  #isListStale = false;

  constructor(api) {
    super();
    this.#api = api;
    addEventListener("hashchange", () => this.user && this.#open());
    document.addEventListener("visibilitychange", () => this.unread.delete(this.thread) && this.update());
    api.follow("events", {
      onOpen: () => this.#catchUp(),
      onEvent: (event) => this.#onEvent(event),
      onLost: (lost) => this.update({ lost }),
    });
  }

  /** The open thread's messages that its history does not have yet. */
  get unsent() {
    return this.outbox.of(this.thread).filter(({ id }) => !this.transcript.has(id));
  }

  get isBusy() {
    return this.transcript.running || this.unsent.some(({ failure }) => !failure);
  }

  /** The ID of the next new chat. It is kept, so that a draft there is found again. */
  get freshThread() {
    return (localStorage[this.#key("fresh")] ??= newId());
  }

  get draft() {
    return localStorage.getItem(this.#key("draft", this.thread)) ?? "";
  }

  set draft(text) {
    this.#keepDraft(this.thread, text);
  }

  /** `files` have a `name` and a `blob`. Throws if the message could not be taken. */
  async send(text, files = []) {
    const { thread, transcript } = this;
    const content = text ? [{ type: "text", text }] : [];
    for (const file of files) {
      const { name } = await this.#api.request("POST", `${threadPath(thread)}/files`, file.blob);
      content.push({ type: "object", name, filename: file.name });
    }
    const isFirst = thread === this.freshThread;
    const words = [...(text || files[0].name).replace(/\s+/g, " ")];
    const title = words.slice(0, TITLE_CHARS).join("") + (words.length > TITLE_CHARS ? "…" : "");
    this.outbox.add(thread, content, isFirst ? title : undefined);
    if (isFirst) localStorage.removeItem(this.#key("fresh"));
    transcript.watch();
  }

  resend({ id, thread, content }) {
    this.outbox.remove((message) => message.id === id);
    this.outbox.add(thread, content);
  }

  /** Sends a command to the open thread. Throws if it is refused. */
  async command(command, headers) {
    const { thread, transcript } = this;
    await this.#api.request("POST", `${threadPath(thread)}/commands`, { id: newId(), ...command }, headers);
    transcript.refresh();
  }

  retry() {
    return this.command({ type: "continue" }, { prefer: "respond-async" });
  }

  async delete() {
    const { thread } = this;
    await this.#api.request("DELETE", threadPath(thread));
    this.outbox.remove((message) => message.thread === thread);
    this.#keepDraft(thread, "");
    this.unread.delete(thread);
    location.replace(linkTo(this.freshThread));
    this.#list();
  }

  showMoreThreads() {
    this.#shownThreads = Math.min(MAX_THREADS, this.#shownThreads + THREADS_PAGE);
    this.#list();
  }

  #key(...parts) {
    return `natter:${JSON.stringify([this.user, ...parts])}`;
  }

  #keepDraft(thread, text) {
    if (text) localStorage.setItem(this.#key("draft", thread), text);
    else localStorage.removeItem(this.#key("draft", thread));
  }

  #catchUp() {
    this.update({ lost: null });
    this.#list();
    this.transcript?.refresh().then(() => this.outbox.recover());
  }

  #begin(user) {
    this.user = user;
    this.outbox = new Outbox(this.#api, this.#key("outbox"));
    this.outbox.addEventListener("change", () => this.update());
    this.#open().then(() => this.outbox.recover());
  }

  #open() {
    const thread = new URLSearchParams(location.hash.slice(1)).get("thread") || this.freshThread;
    history.replaceState(null, "", linkTo(thread));
    const transcript = new Transcript(this.#api, threadPath(thread));
    transcript.addEventListener("change", () => {
      this.outbox.remove((message) => message.thread === thread && transcript.has(message.id));
      this.update();
    });
    this.transcript?.close();
    this.unread.delete(thread);
    this.update({ thread, transcript });
    return transcript.refresh();
  }

  #onEvent(event) {
    if (!this.user) return;
    const thread = event.thread_id ?? "default";
    this.outbox.apply(event);
    if (thread === this.thread) {
      this.transcript.apply(event);
      const news = newsOf(event);
      if (news) announce(news);
    }
    if (event.kind === "answer" && (thread !== this.thread || document.hidden)) this.unread.add(thread);
    if (event.in_reply_to || LIST_EVENTS.includes(event.type)) this.#list();
  }

  /** One request at a time, however many events ask for it. */
  async #list() {
    this.#isListStale = true;
    if (this.#isListing) return;
    this.#isListing = true;
    for (let failures = 0; this.#isListStale; await backOff(failures)) {
      this.#isListStale = false;
      try {
        const page = await this.#api.request("GET", `threads?limit=${this.#shownThreads}`);
        if (!this.user) this.#begin(page.sender_id);
        const hasMoreThreads = page.has_more && this.#shownThreads < MAX_THREADS;
        this.update({ threads: page.threads, hasMoreThreads, unlisted: null });
        failures = 0;
      } catch (unlisted) {
        this.update({ unlisted });
        this.#isListStale = true;
        failures++;
      }
    }
    this.#isListing = false;
  }
}

export const linkTo = (thread) => `#${new URLSearchParams({ thread })}`;

/** What a screen reader should say. Streamed text is left out, as it would be read over and over. */
function newsOf(event) {
  if (event.type === "tool_approval_requested" && !event.operator) return `${describeWait(event)} ${event.reason ?? ""}`;
  if (event.question) return `${describeWait(event)}: ${event.question.message}`;
  if (event.type === "message_end" && event.role === "assistant") return plainText(textOf(event.message?.content));
  if (event.in_reply_to && (event.run_id || event.kind === "refusal")) return describeEnding(event, event.content.length > 0);
}
