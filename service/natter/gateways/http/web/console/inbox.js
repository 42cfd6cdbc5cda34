// All that waits for an operator, live.

import { Icon, html, when } from "../shared/ui.js";
import { useEffect, useLayoutEffect, useRef, useState } from "../vendor/preact.js";
import { Decision, keyOf } from "./decisions.js";
import { Badge, Loading, Pages, Who, api, desk, linkToThread, query } from "./desk.js";

const SHIFT_MS = 700;

export function Inbox() {
  const [state, setState] = useState({});
  const { cursor } = desk.place;
  useEffect(() => {
    const leaving = new AbortController();
    setState({});
    api.follow(`admin/inbox/events?${query({ cursor })}`, {
      signal: leaving.signal,
      onEvent: (data) => data.threads && setState({ data }),
      onLost: (problem) => setState(({ data }) => ({ data, problem })),
    });
    return () => leaving.abort();
  }, [cursor]);
  const { threads, next } = state.data ?? {};
  const isShifting = useShift(threads?.flatMap((thread) => [linkToThread(thread), ...waitsOf(thread).map(keyOf)]) ?? []);
  return html`
    <h1 tabindex="-1">Inbox</h1>
    <${Loading} ...${state} />
    ${threads?.length === 0 && html`<p class="empty"><${Icon} name="check" />${cursor ? "Nothing more waits." : "Nothing waits for an operator."}</p>`}
    <div class="waiting ${isShifting ? "shifting" : ""}">
      ${threads?.map((thread) => html`<${Waiting} key=${linkToThread(thread)} thread=${thread} />`)}
    </div>
    <${Pages} next=${next} />
  `;
}

const waitsOf = ({ approvals, calls }) => [...approvals, ...calls];

/** True for a moment after rows have moved, when a click that was meant for one call would land on another. */
function useShift(keys) {
  const [isShifting, setShifting] = useState(false);
  const [before, timer] = [useRef([]), useRef()];
  useLayoutEffect(() => {
    if (keys.some((key, index) => key !== (before.current[index] ?? key))) {
      setShifting(true);
      clearTimeout(timer.current);
      timer.current = setTimeout(setShifting, SHIFT_MS, false);
    }
    before.current = keys;
  });
  return isShifting;
}

function Waiting({ thread }) {
  const { paused, unanswered, truncated, since } = thread;
  return html`<article class="panel">
    <header>
      <h2><a href=${linkToThread(thread)}><${Who} ...${thread} /></a></h2>
      ${paused && html`<${Badge} tone=${unanswered ? "accent" : ""}>${unanswered ? "Waits for a person's answer" : "Taken over"}<//>`}
      <small>since <time datetime=${since}>${when(since)}</time></small>
    </header>
    ${truncated
      ? html`<p>These calls are too large to be shown here. Open the conversation to decide them.</p>`
      : waitsOf(thread).map((wait) => html`<${Decision} key=${keyOf(wait)} thread=${thread} wait=${wait} />`)}
  </article>`;
}
