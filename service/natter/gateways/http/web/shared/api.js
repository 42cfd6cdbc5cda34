// The gateway's routes and streams. All of the HTTP is here, and none of the DOM.

import { createParser } from "../vendor/sse.js";

const ROOT = new URL("../../", import.meta.url);
const TIMEOUT_MS = 120_000;

export const config = await (await fetch(new URL("web/config.json", ROOT))).json();

/** `status` is 0 if the gateway was not reached. */
class ApiError extends Error {
  constructor(status, body) {
    super(body?.error?.message ?? (status ? `The server answered with status ${status}.` : "There is no connection."));
    Object.assign(this, { status, code: body?.error?.code, body });
  }

  /** Whether the same request may work later. An error reply is final, whatever its status. */
  get isTemporary() {
    return !this.body?.in_reply_to && (this.status === 0 || this.status === 401 || this.status >= 500);
  }
}

export class Api {
  #login;

  constructor(login) {
    this.#login = login;
  }

  /** The parsed answer of a route under `/v1`. `body` is an object or a Blob. Throws `ApiError`. */
  async request(method, path, body, headers = {}) {
    const isJson = body && !(body instanceof Blob);
    const response = await this.#fetch(path, {
      method,
      headers: { "content-type": isJson ? "application/json" : "application/octet-stream", ...headers },
      body: isJson ? JSON.stringify(body) : body,
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    return (await bodyOf(response)) ?? Promise.reject(new ApiError(0));
  }

  /** Follows a stream until `signal` ends it. Events may have been missed before each `onOpen`, so read the state anew there. */
  async follow(path, { onOpen, onEvent, onLost, signal = new AbortController().signal }) {
    for (let failures = 0; !signal.aborted; failures++) {
      const connection = new AbortController();
      const parser = createParser({ onEvent: ({ event, data }) => event !== "error" && onEvent(parse(data) ?? {}) });
      let watchdog;
      const expectMore = () => {
        clearTimeout(watchdog); // a connection can die in silence, as when a phone changes its network
        watchdog = setTimeout(() => connection.abort(), config.keep_alive_s * 2000 + 5000);
      };
      try {
        expectMore();
        const response = await this.#fetch(path, { signal: AbortSignal.any([signal, connection.signal]) });
        const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
        failures = 0;
        onOpen?.();
        for (let chunk; !(chunk = await reader.read()).done; expectMore()) parser.feed(chunk.value);
      } catch (error) {
        if (!signal.aborted) onLost(error instanceof ApiError ? error : new ApiError(0));
      }
      clearTimeout(watchdog);
      connection.abort();
      await backOff(failures);
    }
  }

  async #fetch(path, options, isRetry = false) {
    const token = await this.#login.token();
    const headers = { ...options.headers, authorization: `Bearer ${token}` };
    const response = await fetch(new URL(`v1/${path}`, ROOT), { ...options, headers }).catch(() => {
      throw new ApiError(0);
    });
    if (response.ok) return response;
    const error = new ApiError(response.status, await bodyOf(response));
    if (response.status !== 401) throw error;
    this.#login.refused(token, isRetry && error.message);
    if (isRetry) throw error;
    return this.#fetch(path, options, true);
  }
}

export const threadPath = (id) => `threads/${encodeURIComponent(id)}`;

export const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);

/** Waits longer after each failure, up to 5 s, and not in step with other browsers. */
export function backOff(failures) {
  const longest = Math.min(5000, 250 * 2 ** failures);
  return new Promise((resolve) => setTimeout(resolve, longest * (0.5 + Math.random() / 2)));
}

/** JSON, or null. It keeps the digits of an integer that a Number would round, such as an account's in a call. */
export function parse(text) {
  const exactly = (_, value, context) =>
    context && Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(context.source) : value;
  try {
    return JSON.parse(text, exactly);
  } catch {
    return null;
  }
}

const bodyOf = (response) => response.text().then(parse, () => null);
