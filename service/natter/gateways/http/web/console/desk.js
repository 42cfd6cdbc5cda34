// What every view of the console uses: the operator's routes, the address, and lists that come in pages.

import { Api, config, newId, threadPath } from "../shared/api.js";
import { chooseLogin } from "../shared/login.js";
import { Problem, Store, html } from "../shared/ui.js";
import { useEffect, useState } from "../vendor/preact.js";

const NOTICE_MS = 6000;

export const login = chooseLogin({ scope: config.console_scope, developer: "operator" });
export const api = new Api(login);

/** `place` has the fields of the address's hash, and `notice` says what the last action did. */
class Desk extends Store {
  place = readPlace();
  notice = null;
  #timer;

  constructor() {
    super();
    addEventListener("hashchange", () => this.update({ place: readPlace() }));
  }

  tell(notice) {
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.update({ notice: null }), NOTICE_MS);
    this.update({ notice });
  }
}

export const desk = new Desk();

export function readPlace() {
  return Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
}

/** Without the fields that are empty. */
export const query = (fields) => new URLSearchParams(Object.entries(fields).filter(([, value]) => value));

export const linkTo = (place) => `#${query(place)}`;

export const linkToThread = ({ sender_id: sender, thread_id: thread }, focus) => linkTo({ view: "thread", sender, thread, focus });

export const pathOf = ({ sender_id, thread_id }) => `admin/senders/${encodeURIComponent(sender_id)}/${threadPath(thread_id)}`;

/** Sends a command, and tells what `done` says of its result. Throws if it is refused. */
export async function command(thread, body, done) {
  const reply = await api.request("POST", `${pathOf(thread)}/commands`, { id: newId(), ...body });
  desk.tell(reply.status ? done(reply.result ?? {}) : "That is stored, and takes effect as soon as a replica gets to it.");
}

/** Reads a route, and again every `everyMs` while the page is in view. After a `problem`, the last `data` stays. */
export function useRoute(path, everyMs) {
  const [state, setState] = useState({});
  const [round, setRound] = useState(0);
  useEffect(() => {
    let [isWanted, timer] = [true];
    async function read(isAgain) {
      const news = isAgain && document.hidden ? null : await api.request("GET", path).then((data) => ({ data }), (problem) => ({ problem }));
      if (!isWanted) return;
      if (news) setState((last) => ({ path, data: last.path === path ? last.data : undefined, ...news }));
      const wait = everyMs ?? (news?.problem?.isTemporary || !news ? 3000 : null);
      if (wait) timer = setTimeout(read, wait, true);
    }
    read(false);
    return () => ((isWanted = false), clearTimeout(timer));
  }, [path, round]);
  return { ...(state.path === path && state), reload: () => setRound((count) => count + 1) };
}

export const Loading = ({ data, problem }) =>
  problem ? html`<${Problem} text=${problem.message} />` : !data && html`<p class="quiet">Loading…</p>`;

/** The cursor is in the address, so the browser's Back leads to the page before. */
export const Pages = ({ next }) =>
  (next || desk.place.cursor) &&
  html`<div class="actions">
    ${desk.place.cursor && html`<a class="button" href=${linkTo({ ...desk.place, cursor: null })}>First page</a>`}
    ${next && html`<a class="button" href=${linkTo({ ...desk.place, cursor: next })}>Next page</a>`}
  </div>`;

/** Links that set one `field` of the address. The first of `choices` is the default. */
export const Choice = ({ label, field, choices, place = desk.place }) =>
  html`<nav class="segments" aria-label=${label}>
    ${choices.map(([value, text], index) => {
      const isChosen = (desk.place[field] ?? choices[0][0]) === value;
      return html`<a href=${linkTo({ ...place, [field]: index ? value : null })} aria-current=${isChosen || undefined}>${text}</a>`;
    })}
  </nav>`;

export const Who = ({ sender_id, thread_id }) =>
  html`<bdi>${sender_id}</bdi>${thread_id !== "default" && html` <small><bdi>${thread_id}</bdi></small>`}`;

export const Badge = ({ tone = "", children }) => html`<span class="badge ${tone}">${children}</span>`;

/** `columns` are headings; one that starts with `#` is of numbers. */
export const Table = ({ label, columns, rows }) =>
  html`<div class="table" role="region" aria-label=${label} tabindex="0">
    <table>
      <thead><tr>${columns.map((name) => html`<th class=${name[0] === "#" && "number"}>${name.replace("#", "")}</th>`)}</tr></thead>
      <tbody>${rows.map((row) => html`<tr>${row.map((cell, at) => html`<td class=${columns[at][0] === "#" && "number"}>${cell}</td>`)}</tr>`)}</tbody>
    </table>
  </div>`;

/** The heading takes the focus when the control that had it has gone. */
export const restFocus = () => document.querySelector("h1")?.focus({ preventScroll: true });
