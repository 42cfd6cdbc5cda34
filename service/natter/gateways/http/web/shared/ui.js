// The small parts that every page is made of.

import { h, htm, useLayoutEffect, useReducer, useRef, useState } from "../vendor/preact.js";

export const html = htm.bind(h);

/** State that lives outside the components. */
export class Store extends EventTarget {
  update(fields) {
    Object.assign(this, fields);
    this.dispatchEvent(new Event("change"));
  }
}

/** Draws the component again whenever the store changes. */
export function useStore(store) {
  const [, redraw] = useReducer((count) => count + 1, 0);
  useLayoutEffect(() => {
    store.addEventListener("change", redraw);
    return () => store.removeEventListener("change", redraw);
  }, [store]);
}

/** `run(work)` does one piece of async work at a time, and keeps the message of its failure as `problem`. */
export function useAction() {
  const [state, setState] = useState({});
  const isBusy = useRef(false);
  async function run(work) {
    if (isBusy.current) return;
    isBusy.current = true;
    setState({ busy: true });
    const problem = await work().then(() => null, ({ message }) => message);
    isBusy.current = false;
    setState({ problem });
  }
  return { ...state, run };
}

const ICONS = {
  alert: "M12 8v5m0 3.5v.01M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18z",
  attach: "M19 12l-7 7a5 5 0 0 1-7-7l8-8a3.3 3.3 0 0 1 4.7 4.7l-8 8a1.6 1.6 0 0 1-2.3-2.3L14 8",
  ban: "M6 6l12 12M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18z",
  check: "M5 13l4 4L19 7",
  clock: "M12 7v5l3 2M12 3a9 9 0 1 0 0 18 9 9 0 0 0 0-18z",
  close: "M6 6l12 12M18 6L6 18",
  copy: "M9 9h11v11H9zM15 5V4H4v11h1",
  down: "M12 5v14m-6-6l6 6 6-6",
  edit: "M4 20l1-4L16 5l3 3L8 19z",
  file: "M6 3h8l4 4v14H6zM14 3v4h4",
  menu: "M4 7h16M4 12h16M4 17h16",
  person: "M12 4a4 4 0 1 0 0 8 4 4 0 0 0 0-8zM5 20a7 5 0 0 1 14 0",
  plus: "M12 5v14M5 12h14",
  send: "M12 19V5m-6 6l6-6 6 6",
  share: "M4 8h15m-4-4l4 4-4 4M20 16H5m4-4l-4 4 4 4",
  spark: "M12 3l2.5 6.5L21 12l-6.5 2.5L12 21l-2.5-6.5L3 12l6.5-2.5z",
  spinner: "M12 4a8 8 0 1 1-8 8",
  stop: "M7 7h10v10H7z",
  thumb: "M8 10v10H4V10zM8 10l4-7a2.5 2.5 0 0 1 2.5 2.5V9h4a2 2 0 0 1 2 2.4l-1.3 7a2 2 0 0 1-2 1.6H8",
  tool: "M8 7l-5 5 5 5M16 7l5 5-5 5M13.5 5l-3 14",
  trash: "M4 7h16M9 7V4h6v3M6 7l1 13h10l1-13",
};

export const Icon = ({ name }) =>
  html`<svg class="icon icon-${name}" viewBox="0 0 24 24" aria-hidden="true"><path d=${ICONS[name]} /></svg>`;

/** With an `icon` and no children, it needs a `label`. */
export const Button = ({ icon, label, children, class: kind = "", ...rest }) =>
  html`<button type="button" class="${kind} ${children ? "" : "round"}" aria-label=${label} title=${label} ...${rest}>
    ${icon && html`<${Icon} name=${icon} />`}${children}
  </button>`;

export const Problem = ({ text }) => text && html`<p class="problem" role="alert">${sentence(text)}</p>`;

/** Modal for as long as it is drawn. Closing it puts the focus back where it was. */
export function Dialog({ label, onClose, children, class: kind }) {
  const dialog = useRef();
  useLayoutEffect(() => {
    const node = dialog.current;
    node.showModal();
    return () => node.close();
  }, []);
  const onClick = ({ target }) => target === dialog.current && onClose();
  return html`<dialog ref=${dialog} class=${kind} aria-label=${label} onClose=${onClose} onClick=${onClick}>
    ${children}
  </dialog>`;
}

/** A dialog with one action. `work` gets the `FormData`, and returns a promise. */
export function Confirm({ label, verb, kind = "primary", work, onClose, children }) {
  const { run, busy, problem } = useAction();
  const onSubmit = (event) => {
    event.preventDefault();
    run(() => work(new FormData(event.target)).then(onClose));
  };
  return html`<${Dialog} label=${label} onClose=${onClose}>
    <form onSubmit=${onSubmit} aria-busy=${busy}>
      <h2>${label}</h2>
      ${children}
      <${Problem} text=${problem} />
      <div class="actions"><${Button} onClick=${onClose}>Cancel<//><${Button} type="submit" class=${kind}>${verb}<//></div>
    </form>
  <//>`;
}

/** Has a screen reader say it, once it has finished what it is saying. */
export function announce(text) {
  const region = document.getElementById("announcer");
  region.append(Object.assign(document.createElement("p"), { textContent: text }));
  if (region.children.length > 5) region.firstChild.remove();
}

/** natter's messages start in lower case, and have no full stop. */
export const sentence = (text) => text.replace(/^./, (first) => first.toUpperCase()).replace(/(?<![.!?])$/, ".");

/** `search_wines` and `searchWines` as "Search wines". */
export const inWords = (name) =>
  name
    .replace(/(?<=[a-z])[A-Z]/g, (capital) => ` ${capital.toLowerCase()}`)
    .replace(/[_-]+/g, " ")
    .replace(/^./, (first) => first.toUpperCase());

/** The time, with the date unless it is today. */
export function when(timestamp, format) {
  const time = new Date(timestamp);
  const day = time.toDateString() === new Date().toDateString() ? {} : { day: "numeric", month: "short" };
  return time.toLocaleString([], { ...day, hour: "numeric", minute: "2-digit", ...format });
}
