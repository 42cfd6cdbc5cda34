// The list of threads, and the dialogs that rename and delete one.

import { config } from "../shared/api.js";
import { Button, Confirm, Icon, html, when } from "../shared/ui.js";
import { linkTo } from "./chat.js";

export const titleOf = ({ name, thread_id }) => name || (thread_id === "default" ? "Main chat" : "Untitled chat");

export function Threads({ chat, login, onLeave, children }) {
  const item = (thread) => {
    const id = thread.thread_id;
    const mark = chat.unread.has(id) ? "New reply" : thread.waiting ? "Waiting" : thread.running ? "Working" : null;
    return html`<li key=${id}>
      <a href=${linkTo(id)} aria-current=${id === chat.thread ? "page" : undefined} onClick=${onLeave}>
        <span dir="auto">${titleOf(thread)}</span>
        <small class=${mark && "mark"}>${mark ?? when(thread.updated_at)}</small>
      </a>
    </li>`;
  };
  return html`<nav class="threads" aria-label="Chats">
    <div class="brand"><img src="web/shared/icon.svg" alt="" width="28" height="28" /><b>${config.title}</b>${children}</div>
    <a class="button" href=${linkTo(chat.freshThread)} onClick=${onLeave}><${Icon} name="plus" />New chat</a>
    <ul>
      ${chat.threads.map(item)}
      ${chat.hasMoreThreads && html`<li><${Button} onClick=${() => chat.showMoreThreads()}>Show more chats<//></li>`}
    </ul>
    ${login.signOut && html`<${Button} onClick=${() => login.signOut()}>Sign out<//>`}
  </nav>`;
}

export const Rename = ({ chat, title, onClose }) =>
  html`<${Confirm} label="Rename this chat" verb="Rename" onClose=${onClose} work=${(form) => chat.command({ type: "name", name: form.get("name") })}>
    <input name="name" aria-label="Name" dir="auto" defaultValue=${title} maxlength="200" required onFocus=${({ target }) => target.select()} />
  <//>`;

export const Delete = ({ chat, title, onClose }) =>
  html`<${Confirm} label="Delete this chat?" verb="Delete" kind="danger" onClose=${onClose} work=${() => chat.delete()}>
    <p>“<bdi>${title}</bdi>” and its files will be erased. This cannot be undone.</p>
  <//>`;
