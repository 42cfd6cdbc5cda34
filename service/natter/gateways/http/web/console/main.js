// The operators' console.

import { config } from "../shared/api.js";
import { SignIn } from "../shared/login.js";
import { Button, html, useStore } from "../shared/ui.js";
import { render, useEffect } from "../vendor/preact.js";
import { Conversations } from "./conversations.js";
import { Loading, desk, linkTo, login, readPlace, restFocus, useRoute } from "./desk.js";
import { Inbox } from "./inbox.js";
import { Overview } from "./overview.js";
import { Thread } from "./thread.js";

const TITLE = `${config.title} console`;
const VIEWS = new Map([["inbox", Inbox], ["conversations", Conversations], ["thread", Thread], ["overview", Overview]]);
const SECTIONS = [["inbox", "Inbox"], ["conversations", "Conversations"], ["overview", "Overview"]];

function App() {
  useStore(login);
  const me = useRoute("admin/me");
  if (login.obstacle !== null) return html`<${SignIn} login=${login} title=${TITLE} />`;
  const signOut = login.signOut && html`<${Button} onClick=${() => login.signOut()}>Sign out<//>`;
  if (!me.data) return html`<main class="gate"><h1>${TITLE}</h1><${Loading} ...${me} />${me.problem && signOut}</main>`;
  desk.place = readPlace(); // signing in puts the hash back with no event
  return html`<${Frame} user=${me.data.user}>${signOut}<//>`;
}

function Frame({ user, children }) {
  useStore(desk);
  const { sender, thread } = desk.place;
  const view = VIEWS.has(desk.place.view) && (desk.place.view !== "thread" || sender) ? desk.place.view : "inbox";
  const section = view === "thread" ? "conversations" : view;
  const key = view === "thread" ? JSON.stringify([sender, thread]) : view;
  useEffect(() => {
    document.title = `${new Map(SECTIONS).get(section)} · ${TITLE}`;
    restFocus();
  }, [key]);
  return html`
    <header class="bar">
      <b><img src="web/shared/icon.svg" alt="" width="28" height="28" />${TITLE}</b>
      <nav aria-label="Console">
        ${SECTIONS.map(([name, text]) => html`<a href=${linkTo({ view: name })} aria-current=${name === section ? "page" : undefined}>${text}</a>`)}
      </nav>
      <span><bdi>${user}</bdi>${children}</span>
    </header>
    <main class="view"><${VIEWS.get(view)} key=${key} /></main>
    <p class="notice" role="status">${desk.notice}</p>
  `;
}

render(html`<${App} />`, document.getElementById("app"));
