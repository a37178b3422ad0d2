// Ties the form, the conversation and the inspector together.

import * as api from "./api.js";
import { byId, options } from "./dom.js";
import * as inspector from "./inspector.js";
import * as conversation from "./messages.js";
import * as reports from "./reports.js";

const MODES = ["auto", "required", "none"];
const SERVER_DEFAULT = "default";
const NAMED = "call ";
const EXAMPLE_TOOL = {
  name: "refund",
  description: "Refund an order.",
  parameters: {
    type: "object",
    properties: { order: { type: "string" }, amount: { type: "integer", maximum: 1000 } },
    required: ["order", "amount"],
  },
};

let running = null;
const key = () => byId("key").value.trim();

function readTools() {
  try {
    return JSON.parse(byId("tools").value.trim() || "[]");
  } catch (error) {
    throw new Error(`The tools are not valid JSON: ${error.message}`);
  }
}

function listChoices() {
  const select = byId("choice");
  const chosen = select.value;
  const tools = readTools();
  const names = [...MODES, ...(Array.isArray(tools) ? tools : []).map((tool) => NAMED + tool?.function?.name)];
  select.replaceChildren(...options(names));
  select.value = names.includes(chosen) ? chosen : MODES[0];
}

function buildRequest() {
  const choice = byId("choice").value;
  const onConflict = byId("on-conflict").value;
  const number = (id) => (byId(id).value === "" ? undefined : byId(id).valueAsNumber);
  return {
    model: byId("model").textContent,
    messages: structuredClone(conversation.messages),
    tools: readTools(),
    tool_choice: MODES.includes(choice) ? choice : { type: "function", function: { name: choice.slice(NAMED.length) } },
    on_conflict: onConflict === SERVER_DEFAULT ? undefined : onConflict,
    temperature: number("temperature"),
    max_tokens: number("max-tokens"),
  };
}

function take(reply, { delta, trace = [], conflicts, finish_reason }) {
  reply.content += delta.content ?? "";
  if (delta.reasoning_content) reply.reasoning_content = (reply.reasoning_content ?? "") + delta.reasoning_content;
  for (const { index, ...call } of delta.tool_calls ?? []) {
    if (call.id) (reply.tool_calls ??= []).push(call);
    else reply.tool_calls[index].function.arguments += call.function.arguments;
  }
  conversation.redraw(reply);
  trace.forEach(inspector.add);
  if (conflicts) reports.showConflicts(conflicts);
  if (finish_reason) byId("status").textContent = `Finished: ${finish_reason}`;
}

async function send() {
  if (running) return;
  const request = buildRequest();
  const reply = { role: "assistant", content: "" };
  running = new AbortController();
  byId("stop").disabled = false;
  byId("status").textContent = "Generating…";
  conversation.add(reply);
  reports.showConflicts([]);
  reports.showNotes([]);
  try {
    for await (const chunk of api.streamChunks(request, key(), running.signal)) {
      if ("prompt" in chunk) inspector.begin(chunk.prompt);
      if (chunk.schema_notes) reports.showNotes(chunk.schema_notes);
      take(reply, chunk.choices[0]);
    }
  } catch (error) {
    byId("status").textContent = "Stopped";
    if (error.conflicts) reports.showConflicts(error.conflicts);
    if (error.name !== "AbortError") throw error;
  } finally {
    running = null;
    byId("stop").disabled = true;
    if (!reply.content && !reply.tool_calls && !reply.reasoning_content) conversation.remove(reply);
  }
  if (!conversation.messages.includes(reply)) return;
  reply.tool_calls?.forEach(({ id }, index) => conversation.add({ role: "tool", tool_call_id: id, content: "" }, !index));
}

async function copy(write) {
  const code = Object.assign(byId("code"), { value: write(buildRequest(), Boolean(key())), hidden: false });
  code.focus();
  code.select();
  // Browsers offer the clipboard only on https and localhost.
  byId("status").textContent = "Selected: press Ctrl+C";
  await navigator.clipboard?.writeText(code.value).then(() => (byId("status").textContent = "Copied"), () => {});
}

async function showModel() {
  byId("model").textContent = await api.modelName(key());
}

const reporting = (action) => async () => {
  byId("error").textContent = "";
  try {
    await action();
  } catch (error) {
    byId("error").textContent = error.message;
  }
};

byId("send").onclick = reporting(send);
byId("stop").onclick = () => running?.abort();
byId("add").onclick = () => conversation.add({ role: "user", content: "" }, true);
byId("curl").onclick = reporting(() => copy(api.asCurl));
byId("python").onclick = reporting(() => copy(api.asPython));
byId("key").onchange = reporting(showModel);
byId("tools").oninput = reporting(listChoices);
document.onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) byId("send").click();
  if (event.key === "Escape") byId("stop").click();
};

byId("tools").value = JSON.stringify([{ type: "function", function: EXAMPLE_TOOL }], null, 2);
listChoices();
byId("on-conflict").append(...options([SERVER_DEFAULT, "retry", "error", "force"]));
conversation.add({ role: "user", content: "Refund 40 euros for order A17, and 2500 euros for order B52." });
reporting(showModel)();
