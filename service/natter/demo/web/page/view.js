// Draws a chat. Whatever people, models and tools wrote goes in through textContent, and so stays text.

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
  const { transcript } = chat;
  const unanswered = [...chat.unanswered.values()];
  const results = new Map([...transcript.entries.values()].map(({ message }) => [message.call_id, message]));
  const decided = new Set(unanswered.map((input) => input.call_id));

  const partRow = (key, role, part) => {
    if (part.type === "text") return { key, kind: "text", role, text: part.text };
    if (part.type.startsWith("image")) return { key, kind: "photo", role, url: part.url ?? part.image_url.url };
    if (part.type !== "tool_call") return [];
    const call = { key, id: part.id, name: part.name, args: JSON.stringify(part.arguments) };
    if (transcript.approvals.has(part.id) && !decided.has(part.id)) return { ...call, kind: "approval" };
    const result = results.get(part.id);
    const state = !result ? "running" : result.is_error ? "failed" : "done";
    const text = result ? result.content.map((one) => one.text ?? "[image]").join("\n") : "";
    return { ...call, kind: "call", state, text, label: (!result && transcript.progress.get(part.id)) || state };
  };
  const contentRows = (id, role, content) => content.flatMap((part, index) => partRow(`${id} ${index}`, role, part));
  const inputRows = (inputs, role) => transcript.missing(inputs).flatMap((one) => contentRows(one.id, role, one.content));

  const last = [...transcript.entries.keys()].at(-1);
  const noteRows = ({ id, after, inputs, reply: { error, content } }) => {
    const rows = inputRows(inputs, "user dropped");
    if (!error) return content.length && !rows.length ? [] : [...rows, { key: id, kind: "note", text: "Stopped" }];
    const retry = ["llm_unavailable", "max_turns"].includes(error.code) && after === last && !chat.busy;
    return [...rows, { key: id, kind: "error", text: `${error.message} (${error.code})`, retry }];
  };
  const notesAfter = (id) => transcript.notes.filter(({ after }) => after === id).flatMap(noteRows);

  const rows = notesAfter(undefined);
  for (const [id, { message }] of transcript.entries) {
    if (["user", "assistant"].includes(message.role)) rows.push(...contentRows(id, message.role, message.content));
    if (message.stop_reason === "aborted") rows.push({ key: id, kind: "note", text: "Stopped" });
    if (message.stop_reason === "max_tokens") rows.push({ key: id, kind: "note", text: "Cut off at the length limit" });
    rows.push(...notesAfter(id));
  }
  if (transcript.draft || (chat.busy && !rows.some(({ kind }) => kind === "approval"))) {
    rows.push({ key: "draft", kind: "text", role: "assistant draft", text: transcript.draft?.text ?? "" });
  }
  return [...rows, ...inputRows(unanswered, "user waiting")];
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
  call({ name, args, state, label, text }) {
    const line = [element("b", "", name), element("code", "", args), element("span", "state", label)];
    return element("details", `call ${state}`, element("summary", "", ...line), element("pre", "", `${args}\n\n${text}`));
  },
  approval({ id, name, args }, send) {
    const decide = (approved) => () => send({ type: "approve", call_id: id, approved });
    const fields = Object.entries(JSON.parse(args)).flatMap(([field, value]) => [
      element("dt", "", field),
      element("dd", "", JSON.stringify(value)),
    ]);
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
