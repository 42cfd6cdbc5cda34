// Finds conversations: the latest, a sender's, and those with an error or bad feedback.

import { Button, html, when } from "../shared/ui.js";
import { Badge, Choice, Loading, Pages, Who, desk, linkTo, linkToThread, query, useRoute } from "./desk.js";

const FLAGS = [["all", "All"], ["error", "Errors"], ["feedback", "Bad feedback"]];
const NONE = { error: "No run has failed.", feedback: "No answer has a thumb down." };

export function Conversations() {
  const { sender, thread, flag, cursor } = desk.place;
  const list = useRoute(`admin/conversations?${query({ sender, thread, flag, cursor })}`);
  const { conversations, next } = list.data ?? {};

  function find(event) {
    event.preventDefault();
    const { sender, thread } = event.target.elements;
    if (thread.value.trim() && !sender.value.trim()) return sender.focus(), desk.tell("A thread is found by its sender. Type that too.");
    const link = linkTo({ view: "conversations", sender: sender.value.trim(), thread: thread.value.trim() });
    if (link === location.hash) list.reload();
    else location.hash = link;
  }

  const none = sender ? "There is no such conversation. The IDs must match exactly." : (NONE[flag] ?? "There are no conversations yet.");
  return html`
    <h1 tabindex="-1">Conversations</h1>
    <div class="tools">
      <${Choice} label="Filter" field="flag" choices=${FLAGS} place=${{ view: "conversations" }} />
      <form key=${query({ sender, thread }).toString()} role="search" onSubmit=${find}>
        <input name="sender" aria-label="Sender" placeholder="Sender" defaultValue=${sender} />
        <input name="thread" aria-label="Thread" placeholder="Any thread" defaultValue=${thread} />
        <${Button} type="submit">Find<//>
      </form>
    </div>
    <${Loading} ...${list} />
    ${conversations?.length === 0 && html`<p class="empty">${next || cursor ? "There is nothing on this page." : none}</p>`}
    ${conversations?.length > 0 && html`<ul class="rows">${conversations.map((one) => html`<${Row} ...${one} />`)}</ul>`}
    <${Pages} next=${next} />
  `;
}

function Row(conversation) {
  const { at, text, code, entry_id, run_id } = conversation;
  return html`<li>
    <a href=${linkToThread(conversation, entry_id ?? run_id)}>
      <b><${Who} ...${conversation} /></b>
      <span class="text">
        ${code && html`<${Badge} tone="bad">${code}<//> `}${entry_id && html`<${Badge} tone="bad">Thumb down<//> `}<bdi>${text}</bdi>
      </span>
      <small><time datetime=${at}>${when(at)}</time></small>
    </a>
  </li>`;
}
