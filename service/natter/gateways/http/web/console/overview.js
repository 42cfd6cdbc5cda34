// How the deployment stands, and its dead letters.

import { Button, Confirm, Problem, html, when } from "../shared/ui.js";
import { useState } from "../vendor/preact.js";
import { Badge, Loading, Pages, Table, Who, api, desk, linkToThread, query, restFocus, useRoute } from "./desk.js";
import { count, counted, duration, size } from "./format.js";
import { Usage } from "./usage.js";

const EVERY_MS = 5000;

export function Overview() {
  const status = useRoute("admin/status", EVERY_MS);
  return html`
    <h1 tabindex="-1">Overview</h1>
    <${Loading} ...${status} />
    ${status.data && html`<${Tiles} ...${status.data} />`}
    <${Usage} />
    ${status.data && html`<${Replicas} ...${status.data} />`}
    <${DeadLetters} onReplay=${status.reload} />
  `;
}

function Tiles(status) {
  const { replicas, partitions, storage, storage_limit_bytes: limit, oldest_unanswered_s: oldest } = status;
  const serving = replicas.filter(({ state }) => state === "serving").length;
  const unowned = partitions.filter(({ owner }) => !owner).length;
  const tile = (name, value, detail, isBad) => html`<div class="panel ${isBad ? "bad" : ""}"><dt>${name}</dt><dd><b>${value}</b> <small>${detail}</small></dd></div>`;
  return html`
    <dl class="tiles">
      ${tile("Replicas", count(serving), unowned ? `${counted(unowned, "partition")} with no owner` : "every partition has an owner", unowned)}
      ${tile("Backlog", count(status.inbox_messages), status.inbox_messages && oldest ? `the oldest waits for ${duration(oldest)}` : `${size(status.inbox_bytes)} in the inbox`)}
      ${tile("Storage", size(status.storage_used_bytes), `${limit ? `of ${size(limit)}` : "no limit is known"}${storage === "ok" ? "" : `: ${storage.replace("_", " ")}`}`, storage !== "ok")}
      ${tile("Dead letters", count(status.dead_letters), "input that could not be handled", status.dead_letters)}
    </dl>
    <${Problem} text=${status.index.problem && `the index cannot be used: ${status.index.problem}`} />
    ${status.older_replicas.length > 0 && html`<p class="pending">These replicas run an older version: ${status.older_replicas.join(", ")}.</p>`}
  `;
}

function Replicas({ replicas, partitions }) {
  const state = (one) => html`<${Badge} tone=${{ serving: "good", gone: "bad" }[one.state]}>${one.state}<//>`;
  const health = ({ problem }) => (problem ? html`<${Badge} tone="bad">failing<//> ${problem}` : html`<${Badge} tone="good">answering<//>`);
  const servers = replicas.flatMap((one) => (one.tool_servers ?? []).map((server) => [server.name, one.name, health(server), count(server.tools)]));
  const owned = ({ name }) => partitions.filter(({ owner, routes }) => owner === name && !routes).length;
  const backlog = (one) => [one.routes ?? one.number, one.owner ?? "none", count(one.waiting), count(one.in_progress), one.oldest_s ? duration(one.oldest_s) : "–"];
  return html`
    <section class="panel">
      <h2>Replicas</h2>
      ${replicas.length
        ? html`<${Table} label="Replicas" columns=${["Name", "State", "#Partitions"]} rows=${replicas.map((one) => [one.name, state(one), count(owned(one))])} />`
        : html`<p class="problem">No replica is running. Messages wait in the inbox.</p>`}
      <details class="fold">
        <summary>Partitions</summary>
        <${Table} label="Partitions" columns=${["Partition", "Owner", "#Waiting", "#In progress", "#Oldest"]} rows=${partitions.map(backlog)} />
      </details>
    </section>
    <section class="panel">
      <h2>Tool servers</h2>
      ${servers.length
        ? html`<${Table} label="Tool servers" columns=${["Server", "As seen by", "State", "#Tools"]} rows=${servers} />`
        : html`<p class="quiet">No replica reports one.</p>`}
    </section>
  `;
}

function DeadLetters({ onReplay }) {
  const list = useRoute(`admin/dead-letters?${query({ cursor: desk.place.cursor })}`, EVERY_MS);
  const [chosen, choose] = useState(null);
  const { letters, next } = list.data ?? {};

  async function replay(form) {
    await api.request("POST", `admin/dead-letters/${chosen.number}/replay?${query({ sender: form.get("sender")?.trim() })}`);
    desk.tell(`Letter ${chosen.number} is in the inbox again.`);
    list.reload();
    onReplay();
    requestAnimationFrame(restFocus);
  }

  return html`<section class="panel">
    <h2>Dead letters</h2>
    <${Loading} ...${list} />
    ${letters?.length === 0 && html`<p class="quiet">There are none.</p>`}
    ${letters?.map((letter) => html`<${Letter} key=${letter.number} letter=${letter} onReplay=${() => choose(letter)} />`)}
    <${Pages} next=${next} />
    ${chosen &&
    html`<${Confirm} label="Replay letter ${chosen.number}?" verb="Replay" work=${replay} onClose=${() => choose(null)}>
      <p>It goes to the inbox as a new message. Fix its cause first: <bdi>${chosen.reason}</bdi></p>
      ${!chosen.sender_id && html`<label class="field"><span>Sender</span><input name="sender" required /></label>`}
    <//>`}
  </section>`;
}

function Letter({ letter, onReplay }) {
  const { number, reason, timestamp, body, body_base64, truncated, withheld } = letter;
  const thread = { thread_id: "default", ...letter };
  return html`<article class="letter">
    <header>
      <h3>${number} · ${letter.sender_id ? html`<a href=${linkToThread(thread)}><${Who} ...${thread} /></a>` : "No sender"}</h3>
      <small><time datetime=${timestamp}>${when(timestamp)}</time></small>
      ${truncated || withheld
        ? html`<${Badge}>${withheld ? "Its body was withheld" : "Cut short"}, so it cannot be replayed<//>`
        : html`<${Button} aria-label="Replay letter ${number}" onClick=${onReplay}>Replay<//>`}
    </header>
    <p dir="auto">${reason}</p>
    ${(body || body_base64) && html`<pre tabindex="0">${body ?? `base64: ${body_base64}`}</pre>`}
  </article>`;
}
