// Draws a transcript: messages, tool calls, and how runs ended.

import { useMemo, useState } from "../vendor/preact.js";
import { parse } from "./api.js";
import { Markdown, copy } from "./markdown.js";
import { Arguments } from "./waits.js";
import { Button, Icon, Problem, html, inWords, sentence, useAction, when } from "./ui.js";

const CALL_RESULT = "natter.call_result";
const OUTCOMES = {
  denied: ["ban", "Not allowed"],
  not_run: ["ban", "Not run"],
  stopped: ["ban", "Stopped"],
  succeeded: ["check", "Done"],
  unknown: ["alert", "Interrupted, and may have taken effect"],
};
const WAITS = { input: "Waiting for your answer", client: "Waiting for the app" };
const ENDINGS = {
  aborted: "Stopped",
  content_filter: "The answer was withheld by a content filter.",
  max_tokens: "The answer was cut off at its length limit.",
};

export const textOf = (content = []) => content.map((part) => (part.type === "text" ? part.text : "")).join("");

/**
 * `names` has what to call the `user` and the `assistant`. `onRetry` is offered if the last run failed.
 * `below(entry)` draws what a page adds beneath an answer.
 */
export function Messages({ transcript, names, onRetry, below }) {
  const { entries, endings, draft } = transcript;
  const results = resultsOf(entries);
  const rows = [];
  // A page may begin after a handoff, and then only the state tells who is answering.
  let agent = entries.some(({ type }) => type === "agent_change") ? "default" : transcript.agent;
  let isAnswered = false;
  const author = () => (agent === "default" ? { name: names.assistant } : { name: inWords(agent), isNamed: true });
  const lastMessage = entries.findLastIndex(({ message }) => message);

  for (const [index, entry] of entries.entries()) {
    const { id, message, timestamp } = entry;
    if (message?.role === "user") {
      isAnswered = false;
      rows.push(html`<${Said} key=${id} name=${names.user} content=${message.content} />`);
    } else if (message?.role === "assistant" || message?.terminate) {
      const by = message.api === "person" ? { name: entry.by ? `${entry.by} · a person` : "A person", isNamed: true } : author();
      const parts = message.content.filter(({ type, text }) => type !== "tool_call" && (type !== "text" || text.trim()));
      isAnswered ||= parts.some(({ type }) => type !== "reasoning");
      if (parts.length) rows.push(html`<${Answer} key=${id} ...${by} content=${parts} timestamp=${timestamp}>${below?.(entry)}<//>`);
      for (const call of message.content.filter(({ type }) => type === "tool_call")) {
        rows.push(html`<${Call} key=${call.id} call=${call} result=${results.get(call.id)} transcript=${transcript} />`);
      }
    } else if (dividerOf(entry)) {
      agent = entry.agent ?? agent;
      rows.push(html`<p key=${id} class="divider">${dividerOf(entry)}</p>`);
    }
    if (endings[id]) {
      const retry = index >= lastMessage && !transcript.running && onRetry;
      rows.push(html`<${Ending} key="${id}-end" ending=${endings[id]} isAnswered=${isAnswered} onRetry=${retry} />`);
    }
  }
  if (draft) rows.push(html`<${Answer} key=${draft.id} ...${author()} content=${[{ type: "text", text: draft.text }]} />`);
  return [transcript.hasEarlier && html`<${Earlier} key="earlier" load=${() => transcript.loadEarlier()}>Show earlier messages<//>`, ...rows];
}

export function Said({ name, content, children, class: kind = "" }) {
  const text = textOf(content);
  return html`<article class="message user ${kind}">
    <h2 class="unseen">${name}</h2>
    <${Attachments} content=${content} />
    ${text && html`<p class="bubble" dir="auto">${text}</p>`} ${children}
  </article>`;
}

/** With no `timestamp`, it is still being written. */
function Answer({ name, isNamed, content, timestamp, children }) {
  const text = textOf(content);
  const reasoning = content.map((part) => (part.type === "reasoning" ? part.text : "")).join("");
  return html`<article class="message assistant ${timestamp ? "" : "draft"}">
    <h2 class=${isNamed ? "author" : "unseen"} dir="auto">${name}</h2>
    ${reasoning && html`<details class="reasoning"><summary>Reasoning</summary><${Markdown} text=${reasoning} /></details>`}
    <${Markdown} text=${text} />
    <${Attachments} content=${content} />
    ${timestamp && text &&
    html`<div class="meta">
      <${Button} icon="copy" label="Copy the answer" onClick=${() => copy(text)} />
      ${children}
      <time datetime=${timestamp}>${when(timestamp)}</time>
    </div>`}
  </article>`;
}

function Attachments({ content }) {
  const parts = content.filter(({ type }) => ["image", "file", "object"].includes(type));
  const draw = ({ type, url = "", filename }) => {
    if (type === "image" && url.startsWith("data:image/")) return html`<img src=${url} alt="An attached image" />`;
    const name = filename || (type === "image" ? "An image" : "A file");
    const label = /^https?:/.test(url) ? html`<a href=${url} target="_blank" rel="noopener noreferrer">${name}</a>` : name;
    return html`<span class="chip"><${Icon} name="file" /><bdi>${label}</bdi></span>`;
  };
  return parts.length > 0 && html`<div class="attachments">${parts.map(draw)}</div>`;
}

function Call({ call, result, transcript }) {
  const [isOpen, setOpen] = useState(false);
  const [icon, status] = statusOf(call, result, transcript);
  const text = result && !result.details?.open ? textOf(result.content) : "";
  return html`<details class="call ${icon}" onToggle=${({ target }) => setOpen(target.open)}>
    <summary><${Icon} name=${icon} /><b>${inWords(call.name)}</b> <span>${status}</span></summary>
    ${isOpen &&
    html`<div>
      <${Arguments} values=${call.arguments} />
      <${Output} text=${text} />
      <${Attachments} content=${result?.content ?? []} />
    </div>`}
  </details>`;
}

/** A tool's result. JSON is indented. */
export function Output({ text }) {
  const output = useMemo(() => (/^[[{]/.test(text) && parse(text) ? JSON.stringify(parse(text), null, 2) : text), [text]);
  return output && html`<pre tabindex="0">${output}</pre>`;
}

/** An icon and a few words. */
function statusOf(call, result, { waits, progress, running }) {
  const wait = waits.get(call.id);
  if (result && !result.details?.open) {
    if (!result.is_error) return ["check", "Done"];
    return Object.hasOwn(OUTCOMES, result.details?.outcome) ? OUTCOMES[result.details.outcome] : ["alert", "Failed"];
  }
  if (wait) return waitingFor(wait);
  if (result) return ["clock", "Waiting for a result"];
  if (!running) return OUTCOMES.unknown;
  // A helper's call has the ID `<helper>.<call>`, and is not in this history.
  const ofHelper = call.name.startsWith("ask_") && [...waits.values()].find(({ call_id }) => call_id.includes("."));
  if (ofHelper) return waitingFor(ofHelper);
  // The calls behind one that awaits approval have not begun.
  const isHeld = !progress.has(call.id) && [...waits.values()].some((other) => !other.waits_for && !other.operator);
  return isHeld ? ["clock", "Queued"] : ["spinner", progress.get(call.id) || "Running"];
}

const waitingFor = ({ waits_for }) => ["clock", waits_for ? (WAITS[waits_for] ?? "Waiting for a result") : "Waiting for approval"];

/** By call ID. The late result of a call that was left open replaces the note that it was. */
function resultsOf(entries) {
  const results = new Map();
  for (const { message, custom_type, details, content } of entries) {
    if (message?.role === "tool") results.set(message.call_id, message);
    if (custom_type === CALL_RESULT) results.set(details.call_id, { ...details, content: content.slice(1) });
  }
  return results;
}

/** Says why something follows that no message asked for. */
function dividerOf({ type, custom_type, details, agent, timestamp }) {
  if (type === "agent_change") return agent === "default" ? "Handed back" : `Handed over to ${inWords(agent)}`;
  if (custom_type === "natter.schedule") return `Scheduled · ${when(timestamp)}`;
  if (custom_type === CALL_RESULT) return `Update on ${inWords(details.tool_name)} · ${when(timestamp)}`;
}

/** What to tell of a reply, or of an ending in the history, besides its text. */
export function describeEnding({ error, stop_reason: reason }, isAnswered) {
  if (error) return sentence(error.message);
  if (["paused", "waiting"].includes(reason)) return null;
  return ENDINGS[reason] ?? (isAnswered ? null : "Finished with no answer.");
}

function Ending({ ending, isAnswered, onRetry }) {
  const text = describeEnding(ending, isAnswered);
  if (!ending.error) return text && html`<p class="ending">${text}</p>`;
  const mayWork = !["blocked", "llm_rejected", "context_overflow"].includes(ending.error.code);
  return html`<div class="failure">
    <${Icon} name="alert" />
    <p><b>That did not work.</b> ${text} <small>(${ending.error.code})</small></p>
    ${onRetry && mayWork && html`<${Button} onClick=${onRetry}>Try again<//>`}
  </div>`;
}

export function Earlier({ load, children }) {
  const { run, busy, problem } = useAction();
  return html`<div class="earlier">
    <${Button} aria-disabled=${busy} onClick=${() => run(load)}>${children}<//>
    <${Problem} text=${problem} />
  </div>`;
}
