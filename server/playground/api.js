// Talks to the server as any client would, and writes the same request as code.

const BASE_URL = new URL("v1", document.baseURI).href;

// JSON.parse would round a long integer, and a conflict must show the very value that the model wanted.
const keepDigits = (key, value, context) =>
  context && Number.isInteger(value) && !Number.isSafeInteger(value) ? JSON.rawJSON(context.source) : value;
const failure = ({ message, conflicts }) => Object.assign(new Error(message), { conflicts });

async function call(path, key, init = {}) {
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(BASE_URL + path, { headers, ...init });
  if (!response.ok) throw failure((await response.json()).error);
  return response;
}

export async function modelName(key) {
  return (await (await call("/models", key)).json()).data[0].id;
}

export async function* streamChunks(request, key, signal) {
  const body = JSON.stringify({ ...request, stream: true, trace: true });
  const response = await call("/chat/completions", key, { method: "POST", body, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const frames = (rest + part.value).split("\n\n");
    rest = frames.pop();
    for (const data of frames.map((frame) => frame.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data, keepDigits);
      if (chunk.error) throw failure(chunk.error);
      yield chunk;
    }
  }
  throw new Error("The connection closed before the reply ended.");
}

// The key stays out of copied code, which gets pasted into all sorts of places.
export function asCurl(request, hasKey) {
  const body = JSON.stringify(request, null, 2).replaceAll("'", "'\\''");
  const authorization = hasKey ? ' -H "Authorization: Bearer $TOOLJIG_API_KEY"' : "";
  return `curl '${BASE_URL}/chat/completions' -H 'Content-Type: application/json'${authorization} -d '${body}'`;
}

export function asPython({ on_conflict, ...standard }, hasKey) {
  const request = { ...standard, extra_body: on_conflict && { on_conflict } };
  const words = { true: "True", false: "False", null: "None" };
  const literal = JSON.stringify(request, null, 4).replace(/"(?:[^"\\]|\\.)*"|true|false|null/g, (t) => words[t] ?? t);
  return [
    ...(hasKey ? ["import os", ""] : []),
    "from openai import OpenAI",
    "",
    `client = OpenAI(base_url="${BASE_URL}", api_key=${hasKey ? 'os.environ["TOOLJIG_API_KEY"]' : '"unused"'})`,
    `request = ${literal}`,
    "print(client.chat.completions.create(**request).choices[0].message)",
  ].join("\n");
}
