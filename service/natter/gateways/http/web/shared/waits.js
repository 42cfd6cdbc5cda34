// Cards for the calls that wait: approvals, a tool server's questions, and results that come later.

import { Button, Icon, Problem, html, inWords, useAction, when } from "./ui.js";

const INPUT_TYPES = { email: "email", uri: "url", date: "date", "date-time": "datetime-local" };

/** `onCommand` sends a command and returns a promise. */
export function Wait({ wait, onCommand }) {
  const { run, busy, problem } = useAction();
  const send = (command) => run(() => onCommand({ call_id: wait.call_id, ...command }));
  const mayDecide = !wait.waits_for && !wait.operator;
  if (!wait.question && !mayDecide) {
    const text = wait.waits_for ? wait.note : `${wait.reason ?? ""} This waits for approval by our staff.`;
    return text && html`<p class="pending"><${Icon} name="clock" /><span dir="auto">${text}</span></p>`;
  }
  const title = describeWait(wait);
  return html`<div class="card" role="group" aria-label=${title} aria-busy=${busy}>
    <h2 dir="auto">${title}</h2>
    <${wait.question ? Question : Approval} wait=${wait} send=${send} />
    <${Problem} text=${problem} />
    <small>Open until ${when(wait.expires_at)}</small>
  </div>`;
}

export const describeWait = ({ question, tool_name }) =>
  question ? `${inWords(question.server || tool_name)} asks` : `Allow “${inWords(tool_name)}”?`;

/** The arguments exactly as they will run. Characters that are invisible or turn the text around are spelled out. */
export function Arguments({ values }) {
  const spelled = (text) => text.replace(/(?!\n)[\p{Cc}\p{Cf}]/gu, (one) => `\\u{${one.codePointAt(0).toString(16)}}`);
  const shown = (value) => spelled(typeof value === "string" && value.trim() ? value : JSON.stringify(value, null, 2));
  const rows = Object.entries(values).map(
    ([name, value]) => html`<dt>${spelled(inWords(name))}</dt><dd><bdi>${shown(value)}</bdi></dd>`,
  );
  return rows.length > 0 && html`<dl class="arguments">${rows}</dl>`;
}

/** The second half of a double click could land on the next call's card. */
export function isSingleClick(event) {
  if (event.detail > 1) event.preventDefault();
  return event.detail <= 1;
}

const Approval = ({ wait, send }) => html`
  ${wait.reason && html`<p class="reason" dir="auto">${wait.reason}</p>`}
  <${Arguments} values=${wait.arguments} />
  <div class="actions">
    <${Button} onClick=${() => send({ type: "approve", approved: false })}>Deny<//>
    <${Button} class="primary" onClick=${(event) => isSingleClick(event) && send({ type: "approve", approved: true })}>Allow<//>
  </div>
`;

function Question({ wait: { question }, send }) {
  const answer = (action, content) => send({ type: "resolve", content: { action, content, number: question.number } });
  const decline = html`<${Button} onClick=${() => answer("decline")}>Decline<//>`;
  const message = html`<p class="reason" dir="auto">${question.message}</p>`;
  if (question.mode === "url") {
    const url = URL.parse(question.url);
    return html`${message}
      <p class="address" dir="ltr">${url?.href ?? question.url}</p>
      <div class="actions">
        ${decline}
        ${/^https?:$/.test(url?.protocol) &&
        html`<a class="button primary" href=${url.href} target="_blank" rel="noopener noreferrer" onClick=${() => answer("accept")}>
          Open ${url.host}
        </a>`}
      </div>`;
  }
  const { properties = {}, required = [] } = question.schema;
  const fields = Object.entries(properties);
  const onSubmit = (event) => {
    event.preventDefault();
    const form = new FormData(event.target);
    answer("accept", Object.fromEntries(fields.map(([name, field], index) => [name, valueOf(field, form.getAll(index))])));
  };
  return html`${message}
    <form onSubmit=${onSubmit}>
      ${fields.map(([name, field], index) => html`<${Field} name=${index} label=${field.title ?? inWords(name)} field=${field} required=${required.includes(name)} />`)}
      <div class="actions">${decline}<${Button} type="submit" class="primary">Answer<//></div>
    </form>`;
}

function Field({ name, label, field, required }) {
  const hint = field.description && html`<small dir="auto">${field.description}</small>`;
  const box = (text, value, isSet) =>
    html`<label class="choice"><input type="checkbox" name=${name} value=${value} defaultChecked=${isSet} />${text}</label>`;
  if (field.type === "boolean") return html`<div class="field">${box(label, "yes", field.default)}${hint}</div>`;
  const choices = choicesOf(field);
  if (field.type === "array") {
    const boxes = choices.map((one, index) => box(one.title, index, field.default?.includes(one.const)));
    return html`<fieldset class="field"><legend>${label}</legend>${hint}${boxes}</fieldset>`;
  }
  const isNumber = ["number", "integer"].includes(field.type);
  const limits = isNumber
    ? { type: "number", min: field.minimum, max: field.maximum, step: field.type === "integer" ? 1 : "any" }
    : { type: INPUT_TYPES[field.format] ?? "text", minlength: field.minLength, maxlength: field.maxLength, dir: "auto" };
  // A date-time box has no zone, so it starts empty. The service fills in the default of a field that is left out.
  const start = field.format === "date-time" ? undefined : field.default;
  const control = choices
    ? html`<select name=${name} required=${required}>
        <option value="">Choose…</option>
        ${choices.map((one, index) => html`<option value=${index} defaultSelected=${one.const === field.default}>${one.title}</option>`)}
      </select>`
    : html`<input name=${name} required=${required} defaultValue=${start} ...${limits} />`;
  return html`<label class="field"><span>${label}${!required && html` <small>(optional)</small>`}</span>${hint}${control}</label>`;
}

function choicesOf(field) {
  const { oneOf, anyOf, enum: values, enumNames } = field.items ?? field;
  const choices = oneOf ?? anyOf ?? values?.map((value, index) => ({ const: value, title: enumNames?.[index] }));
  return choices?.map((one) => ({ ...one, title: one.title ?? String(one.const) }));
}

/** Undefined for a field that was left empty. */
function valueOf(field, given) {
  const choices = choicesOf(field);
  if (field.type === "boolean") return given.length > 0;
  if (field.type === "array") return given.map((index) => choices[index].const);
  if (given[0] === "") return undefined;
  if (choices) return choices[given[0]].const;
  if (field.format === "date-time") return new Date(given[0]).toISOString();
  return field.type === "string" ? given[0] : Number(given[0]);
}
