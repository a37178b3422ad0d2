// A tool loop with OpenAI's npm package. Prints the calls that ran and the final text.
import OpenAI from "openai";

const [baseURL, apiKey, mode] = process.argv.slice(2);
const cities = [];
const runner = new OpenAI({ baseURL, apiKey }).chat.completions.runTools({
  model: "gpt-4o",
  stream: mode === "streamed",
  temperature: 0,
  messages: [{ role: "user", content: "What is the weather in Oslo?" }],
  tools: [
    {
      type: "function",
      function: {
        name: "get_weather",
        description: "Get the current weather in a city.",
        parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
        parse: JSON.parse,
        function: ({ city }) => (cities.push(city), "17 degrees and sunny"),
      },
    },
  ],
});
const text = await runner.finalContent();
console.log(JSON.stringify({ cities, text }));
