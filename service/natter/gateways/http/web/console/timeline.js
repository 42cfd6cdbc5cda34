// Draws a thread's steps, each with its time, tokens and cost.

import { Markdown } from "../shared/markdown.js";
import { Earlier, Output } from "../shared/messages.js";
import { Button, Icon, html, inWords, when } from "../shared/ui.js";
import { Arguments } from "../shared/waits.js";
import { useState } from "../vendor/preact.js";
import { Badge } from "./desk.js";
import { Explain } from "./explain.js";
import { duration, spending } from "./format.js";

const SPEAKERS = new Map([
  ["user", "Sender"],
  ["assistant", "A person"],
  ["note", "Note for the model"],
  ["natter.schedule", "Schedule"],
  ["natter.call_result", "Late result"],
]);
const WAITS = { approval: "approval", result: "its result", client: "the app", input: "the sender", helper: "the helper" };
const ICONS = { message: "person", model: "spark", tool: "tool", helper: "share", compaction: "file", handoff: "share", change: "edit" };

export function Timeline({ watch, thread, focus }) {
  const [explained, setExplained] = useState(null);
  const { draft } = watch.transcript;
  const isDrafting = draft && !watch.steps.some(({ id }) => id === draft.id);
  return html`
    ${watch.next && html`<${Earlier} load=${() => watch.loadEarlier()}>Show earlier steps<//>`}
    <${Steps} steps=${watch.steps} focus=${focus} onExplain=${setExplained}>
      ${isDrafting &&
      html`<li key="draft" class="step draft">
        <${Icon} name="spinner" />
        <div class="head"><b>Model</b><span>is writing</span></div>
        <${Markdown} text=${draft.text} />
      </li>`}
    <//>
    ${explained && html`<${Explain} thread=${thread} runId=${explained} onClose=${() => setExplained(null)} />`}
  `;
}

function Steps({ steps, children, ...rest }) {
  // Bars are drawn against the slowest model call, since a tool's time may hold days of waiting.
  const longest = steps.reduce((most, { kind, seconds }) => (kind === "model" ? Math.max(most, seconds) : most), 1);
  // A run is explained at its reply or, until it has one, at its latest model call.
  const ends = new Map(steps.filter(({ kind }) => ["model", "reply"].includes(kind)).map((step) => [step.run_id, step]));
  return html`<ol class="steps">
    ${steps.map((step) => html`<${Step} key=${step.id} step=${step} longest=${longest} isEnd=${ends.get(step.run_id) === step} ...${rest} />`)}${children}
  </ol>`;
}

function Step({ step, longest, isEnd, focus, onExplain }) {
  const { kind, id, run_id, at, seconds, usage, is_error, waits_for, by, agent, feedback } = step;
  const [title, detail] = titleOf(step);
  const isFocus = focus && (id === focus || (kind === "reply" && run_id === focus));
  const icon = is_error ? "alert" : waits_for ? "clock" : (ICONS[kind] ?? "check");
  const isTimed = seconds !== null;
  return html`<li class="step is-${kind} ${is_error ? "failed" : ""} ${isFocus ? "focus" : ""}">
    <${Icon} name=${icon} />
    <div class="head">
      <b>${title}</b>
      ${detail && html`<bdi>${detail}</bdi>`}
      ${kind === "model" && agent && agent !== "default" && html`<${Badge}>${agent}<//>`}
      ${by && html`<span>${kind === "message" ? "by" : "decided by"} <bdi>${by}</bdi></span>`}
      ${step.corrected_from && html`<${Badge} tone="accent">Corrected<//>`}
      ${waits_for && html`<${Badge} tone="accent">Waits for ${WAITS[waits_for] ?? waits_for}<//>`}
      ${is_error && kind !== "reply" && html`<${Badge} tone="bad">Error<//>`}
      ${isEnd && run_id && onExplain && html`<${Button} onClick=${() => onExplain(run_id)}>Explain<//>`}
      <span class="gap"></span>
      ${usage && html`<span class="spent">${spending(usage)}</span>`}
      <span class="took">
        ${isTimed && duration(seconds)}
        ${isTimed && kind !== "reply" && html`<i style=${{ width: `${Math.min(100, (100 * seconds) / longest)}%` }}></i>`}
      </span>
      <time datetime=${at} title=${at}>${when(at, { second: "2-digit" })}</time>
    </div>
    <${Body} step=${step} />
    ${feedback &&
    html`<p class="rating"><${Badge} tone=${feedback.score > 0 ? "good" : "bad"}>Thumb ${feedback.score > 0 ? "up" : "down"}<//> <bdi>${feedback.comment}</bdi></p>`}
  </li>`;
}

function titleOf({ kind, name, text, is_error }) {
  if (kind === "message") return [SPEAKERS.get(name) ?? name];
  if (kind === "reply") return is_error ? ["Failed", name] : [name === "aborted" ? "Stopped" : text ? "Replied" : "Ended with no text"];
  return [inWords(kind), name];
}

function Body({ step }) {
  const { kind, name, text, reasoning } = step;
  if (kind === "tool" || kind === "helper") {
    return html`${step.steps.length > 0 && html`<${Steps} steps=${step.steps} />`}
      <${Fold} label=${text ? "Arguments and result" : "Arguments"} isOpen=${step.is_error}>
        <${Arguments} values=${step.arguments ?? {}} /><${Output} text=${text} />
        ${step.corrected_from && html`<p class="quiet">The model had asked for:</p><${Arguments} values=${step.corrected_from} />`}
      <//>`;
  }
  if (kind === "compaction") return html`<${Fold} label="Summary"><${Markdown} text=${text} /><//>`;
  if (kind === "model" || (kind === "message" && name === "assistant")) {
    return html`${reasoning && html`<${Fold} label="Reasoning"><${Markdown} text=${reasoning} /><//>`}${text && html`<${Markdown} text=${text} />`}`;
  }
  // A good reply only repeats the model's last text.
  return text && (kind !== "reply" || step.is_error) && html`<p class=${name === "user" ? "bubble" : "reason"} dir="auto">${text}</p>`;
}

/** Its content is drawn only while it is open. */
function Fold({ label, isOpen: startsOpen = false, children }) {
  const [isOpen, setOpen] = useState(startsOpen);
  return html`<details class="fold" open=${isOpen} onToggle=${({ target }) => setOpen(target.open)}>
    <summary>${label}</summary>
    ${isOpen && html`<div>${children}</div>`}
  </details>`;
}
