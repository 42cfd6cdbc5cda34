// The chat page.

import { Api, config } from "../shared/api.js";
import { SignIn, chooseLogin } from "../shared/login.js";
import { Messages, Said } from "../shared/messages.js";
import { Button, Dialog, Icon, Problem, html, sentence, useAction, useStore } from "../shared/ui.js";
import { Wait } from "../shared/waits.js";
import { render, useEffect, useRef, useState } from "../vendor/preact.js";
import { Chat } from "./chat.js";
import { Composer, restFocus } from "./composer.js";
import { Delete, Rename, Threads, titleOf } from "./threads.js";
import { Thumbs } from "./thumbs.js";

const NAMES = { user: "You", assistant: config.title };

function App({ chat, login }) {
  useStore(chat);
  useStore(login);
  const [dialog, setDialog] = useState(null);
  const listed = chat.threads.find(({ thread_id }) => thread_id === chat.thread);
  const isBegun = Boolean(listed || chat.transcript?.entries.length);
  const title = isBegun ? titleOf(listed ?? { name: chat.transcript.name, thread_id: chat.thread }) : "New chat";
  const tab = `${chat.unread.size ? `(${chat.unread.size}) ` : ""}${isBegun ? `${title} · ` : ""}${config.title}`;
  useEffect(() => void (document.title = tab), [tab]);

  if (login.obstacle !== null) return html`<${SignIn} login=${login} title=${config.title} />`;
  if (!chat.user) return html`<main class="gate"><h1>${config.title}</h1><p role="status">${troubleOf(chat) ?? "Connecting…"}</p></main>`;
  const close = () => setDialog(null);
  return html`<div class="frame">
    <${Threads} chat=${chat} login=${login} />
    <main>
      <header>
        <${Button} class="menu ${chat.unread.size ? "unread" : ""}" icon="menu" label="Show chats" onClick=${() => setDialog("threads")} />
        <h1 dir="auto">${title}</h1>
        ${isBegun &&
        html`<${Button} icon="edit" label="Rename this chat" onClick=${() => setDialog("rename")} />
          <${Button} icon="trash" label="Delete this chat" onClick=${() => setDialog("delete")} />`}
      </header>
      <p class="trouble" role="status">${troubleOf(chat)}</p>
      <${Conversation} key=${chat.thread} chat=${chat} />
    </main>
    ${dialog === "threads" &&
    html`<${Dialog} class="drawer" label="Chats" onClose=${close}>
      <${Threads} chat=${chat} login=${login} onLeave=${close}><${Button} icon="close" label="Close" onClick=${close} /><//>
    <//>`}
    ${dialog === "rename" && html`<${Rename} chat=${chat} title=${title} onClose=${close} />`}
    ${dialog === "delete" && html`<${Delete} chat=${chat} title=${title} onClose=${close} />`}
  </div>`;
}

function troubleOf({ lost, unlisted, transcript }) {
  const error = lost ?? transcript?.problem ?? unlisted;
  if (!error) return null;
  if (!error.status) return "Offline. Reconnecting…";
  if (!error.isTemporary) return sentence(error.message);
  return transcript ? "Waiting for the service. Nothing is lost." : `Waiting for the service: ${error.message}`;
}

function Conversation({ chat }) {
  const { transcript, unsent } = chat;
  const { run, problem } = useAction();
  const [isAway, setAway] = useState(false);
  const scroller = useRef();
  const toEnd = () => scroller.current?.scrollTo(0, 0); // which is the bottom: see the style sheet
  const act = (work) => (restFocus(), run(work)); // the button that had the focus is about to go
  const onCommand = (command) => chat.command(command).then(restFocus);
  const waits = [...transcript.waits.values()];
  const isEmpty = transcript.loaded && !transcript.hasEarlier && !transcript.entries.some(({ message }) => message) && !unsent.length;
  const isThinking = chat.isBusy && !transcript.draft && !waits.length && !transcript.entries.at(-1)?.message?.stop_reason;

  return html`
    <div id="scroller" ref=${scroller} tabindex="0" role="region" aria-label="Conversation" onScroll=${() => setAway(scroller.current.scrollTop < -200)}>
      ${isEmpty &&
      html`<div class="welcome">
        <img src="web/shared/icon.svg" alt="" width="48" height="48" />
        <h2 dir="auto">${config.greeting}</h2>
        <div>${config.suggestions.map((text) => html`<${Button} dir="auto" onClick=${() => act(() => chat.send(text))}>${text}<//>`)}</div>
      </div>`}
      <div class="log" hidden=${isEmpty}>
        <${Messages} transcript=${transcript} names=${NAMES} onRetry=${() => act(() => chat.retry())} below=${(entry) => html`<${Thumbs} chat=${chat} entry=${entry} />`} />
        ${waits.map((wait) => html`<${Wait} key="${wait.call_id}-${wait.question?.number}" wait=${wait} onCommand=${onCommand} />`)}
        ${unsent.map((message) => html`<${Unsent} key=${message.id} chat=${chat} message=${message} />`)}
        ${isThinking && html`<p class="thinking" role="img" aria-label="Working"><i /><i /><i /></p>`}
        ${transcript.paused && html`<p class="pending"><${Icon} name="clock" />A person has taken over, and will answer here.</p>`}
        <${Problem} text=${problem} />
      </div>
    </div>
    <div class="to-end">${isAway && html`<${Button} class="filled" icon="down" label="Go to the latest message" onClick=${() => (toEnd(), restFocus())} />`}</div>
    <${Composer} chat=${chat} onSent=${toEnd} />
  `;
}

function Unsent({ chat, message }) {
  const { id, content, stored, failure } = message;
  const state = stored ? (chat.transcript.running ? "Waiting for its turn" : "Sent") : "Sending…";
  return html`<${Said} class="unsent" name=${NAMES.user} content=${content}>
    ${failure
      ? html`<p class="problem">Not answered: ${failure}</p>
          <div class="actions">
            <${Button} onClick=${() => (chat.outbox.remove((one) => one.id === id), restFocus())}>Discard<//>
            <${Button} onClick=${() => (chat.resend(message), restFocus())}>Send again<//>
          </div>`
      : html`<small>${state}</small>`}
  <//>`;
}

const login = chooseLogin();
render(html`<${App} chat=${new Chat(new Api(login))} login=${login} />`, document.getElementById("app"));
