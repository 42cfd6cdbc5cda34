// The benchmark's model for pi's packages. Its URL is the process's first argument.
import * as ai from "@earendil-works/pi-ai";
import { openAICompletionsApi } from "@earendil-works/pi-ai/api/openai-completions.lazy";

const baseUrl = process.argv[2];
const free = { input: 0, output: 0, cacheRead: 0, cacheWrite: 0 };
export const model = {
  provider: "bench",
  api: "openai-completions",
  id: "m",
  name: "m",
  baseUrl,
  input: ["text"],
  reasoning: false,
  contextWindow: 128_000,
  maxTokens: 1000,
  cost: free,
};
export const models = ai.createModels();
models.setProvider(
  ai.createProvider({
    id: "bench",
    name: "bench",
    baseUrl,
    api: openAICompletionsApi(),
    models: [model],
    auth: { apiKey: { name: "none", resolve: async () => ({ auth: { apiKey: "none" } }) } },
  }),
);
