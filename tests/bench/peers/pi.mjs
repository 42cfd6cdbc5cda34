// pi-agent-core on the standard turn, with its history in memory and its tools in this process.
// node pi.mjs MODEL_URL SENDERS TURNS
import { Agent } from "@earendil-works/pi-agent-core";
import { model, models } from "./pi-model.mjs";

const [senders, turns] = process.argv.slice(3).map(Number);

function weatherTool(number) {
  return {
    name: `tool${number}`,
    label: "Weather",
    description: "The weather in a city.",
    parameters: { type: "object", required: ["value"], properties: { value: { type: "string" } } },
    async execute(_id, args) {
      return { content: [{ type: "text", text: `Sunny in ${args.value}` }], details: {} };
    },
  };
}
const tools = [...Array(10).keys()].map(weatherTool);

async function conversation(length) {
  const agent = new Agent({
    initialState: { model, tools, systemPrompt: "You are a helpful assistant." },
    streamFn: (...args) => models.streamSimple(...args),
  });
  agent.subscribe(() => {});
  const began = performance.now();
  for (let left = length; left > 0; left--) {
    await agent.prompt("weather?");
    const answer = JSON.stringify(agent.state.messages.at(-1).content);
    if (!answer.includes("word49")) throw new Error(`wrong answer: ${answer}`);
  }
  return performance.now() - began;
}

const many = (count, length) => Promise.all([...Array(count)].map(() => conversation(length)));

await many(50, 5);
const before = process.cpuUsage();
// One sender alone has one short conversation after another, so that its history stays as short as the others'.
const durations = [];
if (senders === 1) for (let done = 0; done < turns; done += 5) durations.push(await conversation(5));
else durations.push(...(await many(senders, turns)));
const spent = process.cpuUsage(before);
const count = senders * turns;
const totalMs = durations.reduce((sum, one) => sum + one);
console.log(JSON.stringify({ cpu_ms: (spent.user + spent.system) / 1000 / count, turn_ms: totalMs / count }));
process.exit();
