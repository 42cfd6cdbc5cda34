// Connects the page's controls to a chat.

import { Chat } from "./chat.js";
import config from "./config.js"; // made by the server: {servers, prefix, agent}
import { shrink } from "./photo.js";
import { draw } from "./view.js";

const STATUS = {
  connecting: "Connecting…",
  ready: "Connected",
  unserved: "Waiting for a replica. Nothing is lost.",
  failing: "Trying again",
  offline: "Offline. Reconnecting…",
  closed: "Disconnected. Reload to try again.",
};

const $ = (id) => document.getElementById(id);

// The page is the wine shop's, unless the server names another agent.
const invitation = config.agent ? "Write a message" : "Ask about wine";
if (config.agent) {
  document.title = document.querySelector("h1").textContent = config.agent;
  $("welcome").replaceChildren(Object.assign(document.createElement("h2"), { textContent: "Say something to begin." }));
}

// The demo trusts the browser. A real site takes the sender and its NATS credentials from its own login.
localStorage.sender ??= `web-${crypto.randomUUID().slice(0, 8)}`;
const sender = new URLSearchParams(location.search).get("sender") || localStorage.sender;
const chat = new Chat({ sender, prefix: config.prefix, storage: sessionStorage, onChange: render });

/** The attached photo, as a promise of its URL, or of null if it turns out to be unusable. */
let photo = null;

function render() {
  draw($("log"), chat, send);
  const status = STATUS[chat.status] + (chat.status === "failing" ? `: ${chat.reason}` : "");
  if ($("status").textContent !== status) Object.assign($("status"), { className: chat.status, textContent: status });
  $("welcome").hidden = !chat.transcript.loaded || $("log").hasChildNodes();
  $("stop").hidden = !chat.busy;
  const asking = chat.transcript.approvals.size > 0;
  $("text").placeholder = asking ? "Or ask for something else" : chat.busy ? "Steer the answer" : invitation;
}

function send(input) {
  $("text").focus();
  $("problem").textContent = "";
  try {
    chat.send(input);
  } catch (error) {
    $("problem").textContent = error.message;
    return false;
  }
  $("scroller").scrollTop = 0; // which is the bottom: see the style sheet
  return true;
}

function attach(file) {
  $("problem").textContent = "";
  const attached = (photo = file && shrink(file, chat.maxPayload / 4).catch(complain));
  Promise.resolve(attached).then((url) => {
    if (photo !== attached) return;
    $("attached").hidden = !url;
    if (url) $("preview").src = url;
  });
}

function complain(error) {
  $("problem").textContent = error.message;
  return null;
}

$("composer").onsubmit = async (event) => {
  event.preventDefault();
  const attached = photo;
  const url = await attached;
  const text = $("text").value.trim().toWellFormed();
  const content = text ? [{ type: "text", text }] : [];
  if (url && photo === attached) content.push({ type: "image_url", image_url: { url } });
  if (content.length === 0 || !send({ content })) return;
  $("text").value = "";
  attach(null);
};

$("text").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
};
$("text").onpaste = ({ clipboardData: { files } }) => {
  if (files[0]?.type.startsWith("image/")) attach(files[0]);
};
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing && !event.repeat && chat.busy) send({ type: "abort" });
};

$("stop").onclick = () => send({ type: "abort" });
$("reset").onclick = () => send({ type: "reset" });
$("choose").onclick = () => $("file").click();
$("file").onchange = () => {
  attach($("file").files[0]);
  $("file").value = ""; // so that the same file can be chosen again
  $("text").focus();
};
$("attached").onclick = () => {
  attach(null);
  $("text").focus();
};
for (const example of $("welcome").querySelectorAll("button")) {
  example.onclick = () => send({ content: [{ type: "text", text: example.textContent }] });
}

render();
chat.run({ servers: config.servers }).catch(complain);
