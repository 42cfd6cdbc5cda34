// The request that the model got in each turn of a run.

import { Button, Dialog, html, inWords } from "../shared/ui.js";
import { useRef, useState } from "../vendor/preact.js";
import { Loading, pathOf, query, useRoute } from "./desk.js";
import { counted } from "./format.js";

export function Explain({ thread, runId, onClose }) {
  const [turn, setTurn] = useState(1);
  const found = useRoute(`${pathOf(thread)}/explanation?${query({ reply: runId, turn })}`);
  const { request, caveats = [] } = found.data ?? {};
  const turns = useRef(0);
  turns.current = request?.turns ?? turns.current;
  return html`<${Dialog} class="explain" label="What the model was asked" onClose=${onClose}>
    <div>
      <header>
        <h2>What the model was asked</h2>
        ${turns.current > 1 &&
        html`<select aria-label="Turn" onChange=${({ target }) => setTurn(target.selectedIndex + 1)}>
          ${Array.from({ length: turns.current }, (_, index) => html`<option>Turn ${index + 1}</option>`)}
        </select>`}
        <${Button} icon="close" label="Close" onClick=${onClose} />
      </header>
      <${Loading} ...${found} />
      ${caveats.map((text) => html`<p class="pending">${text}</p>`)}
      ${found.data && (request ? html`<${Request} ...${request} />` : html`<p>This run called no model.</p>`)}
    </div>
  <//>`;
}

const Request = ({ model, agent, thinking_level, system_prompt, tools, messages }) => html`
  <p class="quiet">Model ${model} · agent ${agent}${thinking_level && ` · thinking ${thinking_level}`}</p>
  ${system_prompt && html`<h3>System prompt</h3><pre>${system_prompt}</pre>`}
  <details class="fold">
    <summary>${counted(tools.length, "tool")}</summary>
    <div>${tools.map(({ name, description, parameters }) => html`<h3>${name}</h3><pre>${description}${"\n"}${JSON.stringify(parameters)}</pre>`)}</div>
  </details>
  ${messages.map(({ role, tool_name, content = [] }) => html`<h3>${inWords(role)} ${tool_name}</h3><pre>${content.map(asText).join("\n")}</pre>`)}
`;

function asText({ type, text, name, filename, arguments: values }) {
  if (type === "tool_call") return `${name}(${JSON.stringify(values)})`;
  return type === "text" ? text : `[${type}] ${filename ?? ""} ${text ?? ""}`.trim();
}
