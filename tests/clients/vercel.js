// Two turns and a tool loop with Vercel's AI SDK and its default provider. Prints what ran and what was sent.
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [baseURL, apiKey, mode] = process.argv.slice(2);
const cities = [];
const texts = [];
const messages = [];
const get_weather = tool({
  description: "Get the current weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: ({ city }) => (cities.push(city), city === "Oslo" ? "17 degrees and sunny" : "24 degrees and cloudy"),
});
const model = createOpenAI({ baseURL, apiKey })("gpt-4o");

let lastRequest;
for (const city of ["Oslo", "Lima"]) {
  messages.push({ role: "user", content: `What is the weather in ${city}?` });
  const options = { model, messages, tools: { get_weather }, temperature: 0, stopWhen: stepCountIs(3) };
  const result = mode === "streamed" ? streamText(options) : await generateText(options);
  texts.push(await result.text);
  messages.push(...(await result.response).messages);
  lastRequest = (await result.request).body;
}
console.log(JSON.stringify({ cities, texts, itemTypes: lastRequest.input.map((item) => item.type) }));
