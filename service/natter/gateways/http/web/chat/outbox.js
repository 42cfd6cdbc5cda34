// Messages from when they are written until the history has them. They outlast a reload, and go out in order.

import { backOff, newId, parse, threadPath } from "../shared/api.js";
import { Store } from "../shared/ui.js";

const MAX_MESSAGES = 32;

export class Outbox extends Store {
  /** `{id, thread, content, title?}`, with `stored` once NATS has it and `failure` if it will get no answer. */
  messages;

  #api;
  #key;
  #isSending = false;
  #asked = new Set();

  constructor(api, key) {
    super();
    this.#api = api;
    this.#key = key;
    this.messages = parse(sessionStorage.getItem(key)) ?? [];
    this.#flush();
  }

  of(thread) {
    return this.messages.filter((message) => message.thread === thread);
  }

  /** With a `title`, the message begins its thread. */
  add(thread, content, title) {
    if (this.messages.length >= MAX_MESSAGES) throw new Error(`${MAX_MESSAGES} messages are already waiting.`);
    this.#keep([...this.messages, { id: newId(), thread, content, title }]);
    this.#flush();
  }

  remove(isDone) {
    if (this.messages.some(isDone)) this.#keep(this.messages.filter((message) => !isDone(message)));
  }

  /** Takes any event or reply. */
  apply({ type, message_id, in_reply_to: ids, status, error }) {
    if (type === "message_end" || status === "ok") this.remove(({ id }) => id === message_id || ids?.includes(id));
    else for (const id of ids ?? []) this.#change(id, { failure: error?.message ?? "stopped before it was read" });
  }

  /** After a gap in the events: a copy of a message starts nothing, but fetches a reply that was missed. */
  async recover() {
    for (const { id } of this.messages) {
      const message = this.messages.find((one) => one.id === id);
      if (!message?.stored || message.failure || this.#asked.has(id)) continue;
      this.#asked.add(id);
      this.apply((await this.#post(message).catch(({ body }) => body)) ?? {});
      this.#asked.delete(id);
    }
  }

  async #flush() {
    if (this.#isSending) return;
    this.#isSending = true;
    for (let message, failures = 0; (message = this.messages.find((one) => !one.stored && !one.failure)); ) {
      try {
        await this.#post(message, { prefer: "respond-async" });
        this.#change(message.id, { stored: true });
        if (message.title) await this.#name(message);
        if (failures) this.recover(); // an earlier try may have been answered
        failures = 0;
      } catch (error) {
        if (error.isTemporary) await backOff(failures++);
        else this.#change(message.id, { failure: error.message });
      }
    }
    this.#isSending = false;
  }

  #post({ id, thread, content }, headers) {
    return this.#api.request("POST", `${threadPath(thread)}/messages`, { id, content }, headers);
  }

  /** A thread works as well with no name. */
  #name({ thread, title }) {
    const command = { type: "name", name: title };
    return this.#api.request("POST", `${threadPath(thread)}/commands`, command, { prefer: "respond-async" }).catch(() => {});
  }

  #change(id, fields) {
    if (this.messages.some((one) => one.id === id)) this.#keep(this.messages.map((one) => (one.id === id ? { ...one, ...fields } : one)));
  }

  #keep(messages) {
    sessionStorage.setItem(this.#key, JSON.stringify(messages));
    this.update({ messages });
  }
}
