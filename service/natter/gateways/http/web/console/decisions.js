// A call that waits, with what an operator can do about it.

import { parse } from "../shared/api.js";
import { Button, Icon, Problem, html, inWords, useAction, when } from "../shared/ui.js";
import { Arguments, isSingleClick } from "../shared/waits.js";
import { useEffect, useRef, useState } from "../vendor/preact.js";
import { command, restFocus } from "./desk.js";

/** A call that has been approved may go on to wait for its result. */
export const keyOf = ({ call_id, waits_for }) => `${call_id}-${waits_for}`;

export function Decision({ thread, wait }) {
  const { run, busy, problem } = useAction();
  const name = `“${inWords(wait.tool_name)}”`;
  if (wait.waits_for && wait.waits_for !== "result") {
    const what = wait.question ? html`the sender's answer to “<bdi>${wait.question.message}</bdi>”` : "the sender's app";
    return html`<p class="pending"><${Icon} name="clock" /><span>${name} waits for ${what}.</span></p>`;
  }
  /** `fields` is called for the command's fields, and may throw. */
  const send = (fields, done) => run(async () => command(thread, { call_id: wait.call_id, ...fields() }, done).then(restFocus));
  const title = wait.waits_for ? `${name} waits for its result` : `Allow ${name}?`;
  return html`<div class="card" role="group" aria-label=${title} aria-busy=${busy}>
    <b>${title}</b>
    ${(wait.reason || wait.note) && html`<p class="reason" dir="auto">${wait.reason || wait.note}</p>`}
    <${wait.waits_for ? Result : Approval} wait=${wait} name=${name} send=${send} />
    <${Problem} text=${problem} />
    <small>Open until ${when(wait.expires_at)}${!wait.waits_for && !wait.operator && ". The sender may decide this too"}</small>
  </div>`;
}

function Approval({ wait, name, send }) {
  const [mode, setMode] = useState(null);
  const [form, shown] = [useRef(), useRef(null)];
  useEffect(() => {
    if (shown.current !== mode) form.current.querySelector(mode ? "textarea, input" : "button")?.focus();
    shown.current = mode;
  }, [mode]);

  function onSubmit(event) {
    event.preventDefault();
    const [approved, { elements }] = [mode !== "deny", event.target];
    const fields = () => ({
      type: "approve",
      approved,
      arguments: mode === "correct" ? corrected(wait.arguments, event.target.querySelectorAll("textarea")) : undefined,
      reason: elements.reason?.value.toWellFormed() || undefined,
    });
    // The first decision stands, and someone else may have been quicker.
    send(fields, (result) => `${name} was ${result.approved === approved ? "" : "already "}${result.approved ? "allowed" : "denied"}.`);
  }

  const field = ([key, value]) =>
    html`<label class="field"><span>${inWords(key)}${typeof value !== "string" && html` <small>(JSON)</small>`}</span>
      <textarea rows="1" dir="auto" defaultValue=${asText(value)}></textarea>
    </label>`;
  const others = mode
    ? html`<${Button} key="cancel" onClick=${() => setMode(null)}>Cancel<//>`
    : html`<${Button} key="deny" onClick=${() => setMode("deny")}>Deny…<//>
        ${Object.keys(wait.arguments).length > 0 && html`<${Button} onClick=${() => setMode("correct")}>Correct…<//>`}`;
  return html`<form ref=${form} onSubmit=${onSubmit}>
    ${mode === "correct" ? Object.entries(wait.arguments).map(field) : html`<${Arguments} values=${wait.arguments} />`}
    ${mode === "deny" &&
    html`<label class="field"><span>Reason <small>(optional; the model and the sender can read it)</small></span><input name="reason" dir="auto" maxlength="1000" /></label>`}
    <div class="actions">
      ${others}
      <${Button} type="submit" onClick=${isSingleClick} class=${mode === "deny" ? "danger" : "primary"}>${{ deny: "Deny", correct: "Allow as corrected" }[mode] ?? "Allow"}<//>
    </div>
  </form>`;
}

function Result({ wait, name, send }) {
  function onSubmit(event) {
    event.preventDefault();
    const { content, failed } = event.target.elements;
    const fields = () => ({ type: "resolve", content: content.value.toWellFormed(), is_error: failed.checked });
    send(fields, () => `${name} has its result.`);
  }
  return html`<form onSubmit=${onSubmit}>
    <${Arguments} values=${wait.arguments} />
    <label class="field"><span>Result</span><textarea name="content" rows="2" dir="auto" required></textarea></label>
    <div class="actions">
      <label class="choice"><input type="checkbox" name="failed" />The call failed</label>
      <${Button} type="submit" class="primary">Send the result<//>
    </div>
  </form>`;
}

const asText = (value) => (typeof value === "string" ? value : JSON.stringify(value, null, 2));

/** Undefined if nothing was changed. A box holds no carriage return, so one that was left alone keeps the original. */
function corrected(original, boxes) {
  const changes = Object.entries(original).flatMap(([key, value], index) => {
    const text = boxes[index].value.toWellFormed();
    if (text === asText(value).replace(/\r\n?/g, "\n")) return [];
    if (typeof value === "string") return [[key, text]];
    if (parse(text) === null && text.trim() !== "null") throw new Error(`“${inWords(key)}” is not JSON, such as 12.5, true or "text"`);
    return [[key, parse(text)]];
  });
  return changes.length ? { ...original, ...Object.fromEntries(changes) } : undefined;
}
