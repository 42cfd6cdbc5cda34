// Evaluates each line of its input, with helpers that only construct the SDKs' clients and read their state.
const readline = require("node:readline");
const { createRequire } = require("node:module");
const { pathToFileURL } = require("node:url");

const packages = createRequire(`${process.env.PACKAGES}/`);
const load = (name) => import(pathToFileURL(packages.resolve(name)));
const headers = () => ({ Authorization: `Bearer ${token}` });
const warnings = [];
console.warn = console.error = (...words) => warnings.push(words.join(" "));
process.on("unhandledRejection", console.error);

async function until(condition) {
  for (const end = Date.now() + 30_000; !condition(); await new Promise((go) => setTimeout(go, 5))) {
    if (Date.now() > end) throw new Error(`never came true: ${condition} ${JSON.stringify(globalThis.chat?.messages)}`);
  }
}

// `Chat` is what `useChat` holds. Version 6 is there without its React package, so its state is kept here.
async function openChat({ body, version = 7, ...options } = {}) {
  const ai = await load(version === 7 ? "ai" : "ai-6");
  const api = `${url}/v1/ai-sdk${version === 7 ? "" : "?sdk=6"}`;
  const init = {
    id: "t/1",
    transport: new ai.DefaultChatTransport({ api, headers, body }),
    sendAutomaticallyWhen: (chat) =>
      ai.lastAssistantMessageIsCompleteWithApprovalResponses(chat) || ai.lastAssistantMessageIsCompleteWithToolCalls(chat),
    ...options,
  };
  const state = {
    status: "ready",
    messages: [],
    snapshot: structuredClone,
    pushMessage: (message) => state.messages.push(structuredClone(message)),
    replaceMessage: (index, message) => (state.messages[index] = structuredClone(message)),
  };
  globalThis.chat = version === 7 ? new (await load("@ai-sdk/react")).Chat(init) : new ai.AbstractChat({ ...init, state });
}

async function stored() {
  const { messages } = await (await fetch(`${url}/v1/ai-sdk/t%2F1/messages`, { headers: headers() })).json();
  return (await load("ai")).validateUIMessages({ messages });
}

const brief = (part) => part.text ?? part.filename ?? part.mediaType ?? `${part.type} ${part.state}`;
const shown = (messages = chat.messages) =>
  messages.map(({ parts }) => parts.filter((part) => part.type !== "step-start").map(brief));
const lastPart = () => chat.lastMessage?.parts.at(-1);
const showing = (text) => until(() => chat.status === "ready" && lastPart()?.text === text).then(() => shown());

function openAgent(options) {
  globalThis.agent = new (packages("@ag-ui/client").HttpAgent)({ url: `${url}/v1/ag-ui`, threadId: "t1", headers: headers(), ...options });
  agent.subscribe({ onEvent: ({ event }) => void events.push(event) });
}

async function run(content, parameters) {
  globalThis.events = [];
  if (content) agent.addMessage({ id: crypto.randomUUID(), role: "user", content });
  await agent.runAgent(parameters);
  return said();
}

const said = () => agent.messages.map((one) => [one.role, one.content ?? one.toolCalls.map((call) => call.function.name)]);

// Bundles a component as an app's build would, and renders it into a page.
async function render(source) {
  const contents = `${source}
    import { createRoot } from "react-dom/client";
    createRoot(document.querySelector("main")).render(<Chat token=${JSON.stringify(token)} />);`;
  const stdin = { contents, loader: "jsx", resolveDir: process.env.PACKAGES };
  const { outputFiles } = await packages("esbuild").build({ stdin, bundle: true, jsx: "automatic", write: false });
  const { window } = new (packages("jsdom").JSDOM)("<main></main>", { url, runScripts: "outside-only" });
  const missing = { fetch, Headers, Response, AbortController, ReadableStream, TransformStream, WritableStream };
  Object.assign(window, missing, { TextDecoder, TextEncoder, TextDecoderStream, structuredClone });
  window.eval(outputFiles[0].text);
  globalThis.page = window.document;
}

readline.createInterface({ input: process.stdin }).on("line", async (line) => {
  const { code, variables } = JSON.parse(line);
  Object.assign(globalThis, variables);
  const timeout = new Promise((_, fail) => setTimeout(() => fail(new Error(`never ended: ${code}`)), 40_000).unref());
  try {
    const value = await Promise.race([timeout, (async () => eval(code))()]);
    console.log(JSON.stringify(warnings.length ? { error: warnings.splice(0).join("\n") } : { value }));
  } catch (error) {
    console.log(JSON.stringify({ error: error.stack }));
  }
});
