// Draws a chat. Whatever people, models and tools wrote goes in through textContent, and so stays text.

const ENDINGS = { aborted: "Stopped", max_tokens: "Cut off at the length limit", content_filter: "Filtered" };

const drawn = new Map(); // by key: {row, node}

/** Keeps the nodes of unchanged rows, so that focus, selection and open details outlast streaming. */
export function draw(list, chat, send) {
  const rows = new Map(rowsOf(chat).map((row) => [row.key, row]));
  for (const [key, { row, node }] of drawn) {
    if (rows.has(key) && Object.entries(rows.get(key)).every(([name, value]) => row[name] === value)) continue;
    node.remove();
    drawn.delete(key);
  }
  [...rows.values()].forEach((row, index) => {
    if (!drawn.has(row.key)) drawn.set(row.key, { row, node: NODES[row.kind](row, send) });
    const { node } = drawn.get(row.key);
    if (list.children[index] !== node) list.insertBefore(node, list.children[index] ?? null);
  });
}

/** Flat descriptions of all that is to be seen, from top to bottom. */
function rowsOf(chat) {
  const { entries, draft } = chat.transcript;
  const notes = [...chat.transcript.notes];
  const rows = [];
  for (const [id, { message, timestamp }] of entries) {
    const { role, content, stop_reason: ending } = message;
    // By time, since a reply may have come before the history that it follows.
    while (notes[0]?.reply.timestamp < timestamp) rows.push(...noteRows(chat, notes.shift(), false));
    if (role === "user" || role === "assistant") rows.push(...contentRows(chat, id, role, content));
    if (ending in ENDINGS) rows.push({ key: id, kind: "note", text: ENDINGS[ending] });
  }
  rows.push(...notes.flatMap((note) => noteRows(chat, note, note === notes.at(-1) && !chat.busy)));
  if (draft || (chat.busy && !rows.some(({ kind }) => kind === "approval"))) {
    rows.push({ key: "draft", kind: "text", role: "assistant draft", text: draft?.text ?? "" });
  }
  return [...rows, ...inputRows(chat, [...chat.unanswered.values()], "user waiting")];
}

function contentRows(chat, id, role, content) {
  return content.flatMap((part, index) => {
    const key = `${id} ${index}`;
    if (part.type === "text") return { key, kind: "text", role, text: part.text };
    if (part.type.startsWith("image")) return { key, kind: "photo", role, url: part.url ?? part.image_url.url };
    return part.type === "tool_call" ? callRow(chat, part) : [];
  });
}

function callRow({ transcript, unanswered }, { id, name, arguments: args }) {
  const call = { key: id, name, args: JSON.stringify(args) };
  const decided = () => [...unanswered.values()].some((input) => input.call_id === id);
  // The request's arguments are those that run. The model's may have been changed by the tool's `prepare`.
  const request = transcript.approvals.get(id);
  if (request && !decided()) return { ...call, kind: "approval", args: JSON.stringify(fieldsOf(request.arguments)) };
  const result = [...transcript.entries.values()].find(({ message }) => message.call_id === id)?.message;
  if (!result) return { ...call, kind: "call", state: "running", label: transcript.progress.get(id), text: "" };
  const text = result.content.map((part) => part.text ?? "[image]").join("\n");
  return { ...call, kind: "call", state: result.is_error ? "failed" : "done", text };
}

/** Names and values as text. Marks that would reorder what is read are spelt out. */
function fieldsOf(args) {
  const spelt = (mark) => `\\u${mark.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const shown = (text) => text.replace(/\p{Bidi_Control}/gu, spelt);
  return Object.entries(args).map(([field, value]) => [shown(field), shown(JSON.stringify(value))]);
}

function inputRows(chat, inputs, role) {
  return chat.transcript.missing(inputs).flatMap(({ id, content }) => contentRows(chat, id, role, content));
}

function noteRows(chat, { inputs, reply: { error, content } }, isLast) {
  const rows = inputRows(chat, inputs, "user dropped");
  const key = inputs[0].id;
  if (error) {
    const retry = isLast && ["llm_unavailable", "max_turns"].includes(error.code);
    return [...rows, { key, kind: "error", text: `${error.message} (${error.code})`, retry }];
  }
  const markedInHistory = content?.length > 0 && rows.length === 0;
  return markedInHistory ? [] : [...rows, { key, kind: "note", text: ENDINGS.aborted }];
}

const NODES = {
  text({ role, text }) {
    const node = element("p", `bubble ${role}`, ...(role.startsWith("user") ? [text] : emphasised(text)));
    if (role.endsWith("draft")) node.ariaHidden = "true"; // screen readers get the text once, when it is whole
    return node;
  },
  photo({ role, url }) {
    // Loading a URL that a model chose could leak the conversation.
    if (!url.startsWith("data:image/")) return element("p", `bubble ${role}`, url);
    return Object.assign(element("img", `photo ${role}`), { src: url, alt: "A photo" });
  },
  call({ name, args, state, label = state, text }) {
    const line = [element("b", "", name), element("code", "", args), element("span", "state", label)];
    const whole = element("pre", "", `${args}\n\n${text}`);
    return element("details", `call ${state}`, element("summary", "", ...line), whole);
  },
  approval({ key, name, args }, send) {
    const decide = (approved) => () => send({ type: "approve", call_id: key, approved });
    const fields = JSON.parse(args).flatMap(([field, value]) => [element("dt", "", field), element("dd", "", value)]);
    const buttons = element("div", "", button("Deny", "", decide(false)), button("Allow", "primary", decide(true)));
    return element("section", "approval", element("h2", "", `Allow ${name}?`), element("dl", "", ...fields), buttons);
  },
  note: ({ text }) => element("p", "note", text),
  error({ text, retry }, send) {
    const again = retry ? [button("Try again", "", () => send({ type: "continue" }))] : [];
    return element("p", "error", element("span", "", text), ...again);
  },
};

/** The little Markdown that a chat needs: **bold**, *italics* and `code`. */
function emphasised(text) {
  return text.split(/(\*\*[^*\n]+\*\*|\B\*[^*\s][^*\n]*\*\B|`[^`\n]+`)/).map((piece, index) => {
    if (index % 2 === 0) return piece;
    if (piece.startsWith("**")) return element("strong", "", piece.slice(2, -2));
    return element(piece.startsWith("*") ? "em" : "code", "", piece.slice(1, -1));
  });
}

function button(label, className, onclick) {
  return Object.assign(element("button", className, label), { onclick });
}

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  const span = (textContent) => Object.assign(document.createElement("span"), { textContent });
  node.append(...children.map((child) => (typeof child === "string" ? span(child) : child)));
  return node;
}
