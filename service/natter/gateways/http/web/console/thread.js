// One conversation: read it, watch it, take it over and hand it back.

import { newId } from "../shared/api.js";
import { Messages } from "../shared/messages.js";
import { Button, Problem, html, useAction, useStore } from "../shared/ui.js";
import { useEffect, useLayoutEffect, useMemo, useRef } from "../vendor/preact.js";
import { Decision, keyOf } from "./decisions.js";
import { Badge, Choice, Loading, Who, api, command, desk, linkTo, pathOf } from "./desk.js";
import { Timeline } from "./timeline.js";
import { Watch } from "./watch.js";

const WAYS = [["timeline", "Timeline"], ["chat", "As the sender sees it"]];

export function Thread() {
  const { sender, show, focus } = desk.place;
  const thread = { sender_id: sender, thread_id: desk.place.thread || "default" };
  const watch = useMemo(() => new Watch(thread, focus), []);
  const scroller = useRef();
  useStore(watch);
  useLayoutEffect(() => () => watch.close(), []);
  useEffect(() => {
    watch.ready.then(() => requestAnimationFrame(() => scroller.current?.querySelector(".focus")?.scrollIntoView({ block: "center" })));
  }, []);
  const { transcript, steps } = watch;
  const problem = watch.problem ?? watch.lost ?? transcript.problem;
  return html`<div class="thread">
    <header>
      <h1 tabindex="-1"><a href=${linkTo({ view: "conversations", sender })} title="All of this sender's threads"><${Who} ...${thread} /></a></h1>
      ${transcript.name && html`<span class="quiet" dir="auto">${transcript.name}</span>`}
      <${State} transcript=${transcript} />
      <${Choice} label="View" field="show" choices=${WAYS} />
    </header>
    <${Loading} data=${steps} problem=${problem} />
    <div class="scroller" ref=${scroller} tabindex="0" role="region" aria-label="Conversation">
      <div class="log">
        ${show === "chat"
          ? html`<${Messages} transcript=${transcript} names=${{ user: sender, assistant: "The agent" }} />`
          : steps && html`<${Timeline} watch=${watch} thread=${thread} focus=${focus} />`}
        ${[...transcript.waits.values()].map((wait) => html`<${Decision} key=${keyOf(wait)} thread=${thread} wait=${wait} />`)}
      </div>
    </div>
    ${steps && transcript.loaded && html`<${Takeover} watch=${watch} thread=${thread} />`}
  </div>`;
}

function State({ transcript: { paused, running, waits, agent } }) {
  return html`${agent !== "default" && html`<${Badge}>With ${agent}<//>`}
    ${paused && html`<${Badge} tone="accent">Taken over<//>`}
    ${waits.size > 0 ? html`<${Badge} tone="accent">Waiting<//>` : running && html`<${Badge} tone="good">Working<//>`}`;
}

function Takeover({ watch, thread }) {
  const { run, busy, problem } = useAction();
  const [box, attempt] = [useRef(), useRef({})];
  const { paused, running, entries } = watch.transcript;
  const isUnanswered = entries.findLast(({ message }) => message)?.message.role === "user";
  const act = (work) => run(() => work().then(() => (watch.refresh(), box.current?.focus())));
  const send = (type, done) => command(thread, { type }, () => done);

  async function append(role) {
    const content = box.current.value;
    // If the answer to it was lost, a second try has the same ID, and so is not stored twice.
    if (attempt.current.content !== content || attempt.current.role !== role) attempt.current = { id: newId(), role, content };
    const body = { ...attempt.current, type: "append", content: content.toWellFormed() };
    await command(thread, body, () => (role === "note" ? "The note is stored." : "The answer is sent.")).catch((error) => {
      if (!error.isTemporary) attempt.current = {};
      throw error;
    });
    attempt.current = {};
    if (box.current) box.current.value = box.current.value.replace(content, "");
  }

  async function handBack(andAnswer) {
    await send("unpause", "The agent has the conversation again.");
    if (andAnswer) await api.request("POST", `${pathOf(thread)}/commands`, { type: "continue" }, { prefer: "respond-async" });
  }

  function onSubmit(event) {
    event.preventDefault();
    act(() => append(event.submitter?.value ?? "assistant"));
  }

  return html`<form class="takeover" onSubmit=${onSubmit} aria-busy=${busy}>
    <${Problem} text=${problem} />
    <textarea ref=${box} rows="2" dir="auto" aria-label="Answer or note" placeholder="Answer as a person, or leave the model a note" required></textarea>
    <div class="actions">
      ${paused
        ? html`<${Button} onClick=${() => act(() => handBack(false))}>Hand back<//>
            ${isUnanswered && html`<${Button} onClick=${() => act(() => handBack(true))}>Hand back and have it answer<//>`}`
        : html`<${Button} onClick=${() => act(() => send("pause", "The agent is paused, and you have the conversation."))}>Take over<//>`}
      ${running && html`<${Button} onClick=${() => act(() => send("abort", "The run is stopped."))}>Stop the run<//>`}
      <span class="gap"></span>
      <${Button} key="note" type="submit" value="note">Add as a note<//>
      <${Button} key="answer" type="submit" value="assistant" class="primary">Send to the sender<//>
    </div>
  </form>`;
}
