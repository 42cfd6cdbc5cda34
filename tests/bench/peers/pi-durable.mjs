// pi-durable on its SQLite storage, with its tools in this process. durable_systems.py has what it reads and writes.
// node pi-durable.mjs MODEL_URL FILE SYNCHRONOUS
import { createInterface } from "node:readline";
import { BACKGROUND_CONTEXT as context } from "@earendil-works/chord/context";
import * as durable from "@earendil-works/pi-durable";
import { SqliteStorage } from "@earendil-works/pi-durable/storage/sqlite";
import { openNodeSqliteDatabase } from "@earendil-works/pi-durable/storage/sqlite/node";
import { model, models } from "./pi-model.mjs";

const [file, synchronous] = process.argv.slice(3);
const agent = { model: { provider: model.provider, modelId: model.id }, instructions: "You are a helpful assistant." };
let calls = 0;

function weatherTool(number) {
  return durable.defineTool({
    name: `tool${number}`,
    description: "The weather in a city.",
    parameters: { type: "object", required: ["value"], properties: { value: { type: "string" } } },
    async execute(args) {
      calls += 1;
      return { output: [{ type: "text", text: `Sunny in ${args.value}` }] };
    },
  });
}

const registry = durable.createRegistry();
registry.install(durable.defineExtension({ name: "bench", tools: [...Array(10).keys()].map(weatherTool) }));
const database = await openNodeSqliteDatabase(file);
await database.exec(`PRAGMA synchronous = ${synchronous}`);
const harness = await durable.Harness.open(await SqliteStorage.open(database), { models, registry }, context);
harness.resume();

async function answer({ id, text, conversation: known }) {
  const conversation = await (known
    ? harness.conversation(known, context)
    : harness.createConversation({ ownership: { kind: "ownerless" }, agent }, context));
  const submission = await conversation.submit({ type: "input", content: text, requestId: id }, context);
  const outcome = await submission.wait(context);
  if (outcome.status !== "done") throw new Error(`no answer: ${JSON.stringify(outcome)}`);
  const entry = await conversation.commit((tx) => tx.entry(durable.AssistantEntry, outcome.answer), context);
  console.log(JSON.stringify({ id, conversation: conversation.id, text: entry.model[0].content[0].text, calls }));
}

console.log("ready");
createInterface({ input: process.stdin }).on("line", (line) => answer(JSON.parse(line))).on("close", process.exit);
