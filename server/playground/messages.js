// The conversation, in OpenAI's shape, and its editor.

import { byId, element, options } from "./dom.js";

export const messages = [];

export function add(message, takesFocus = false) {
  messages.push(message);
  byId("messages").append(view(message));
  if (takesFocus) byId("messages").lastChild.querySelector("textarea").focus();
}

export function redraw(message) {
  byId("messages").children[messages.indexOf(message)]?.replaceWith(view(message));
}

export function remove(message) {
  const ids = message.tool_calls?.map((call) => call.id) ?? [];
  for (const gone of messages.filter((other) => other === message || ids.includes(other.tool_call_id))) {
    byId("messages").children[messages.indexOf(gone)].remove();
    messages.splice(messages.indexOf(gone), 1);
  }
}

function editor(owner, field, label, placeholder = "") {
  const oninput = (event) => (owner[field] = event.target.value);
  return element("textarea", { value: owner[field], ariaLabel: label, placeholder, oninput });
}

function heading(message) {
  if (message.role === "tool") {
    const call = messages.flatMap((other) => other.tool_calls ?? []).find(({ id }) => id === message.tool_call_id);
    return element("span", {}, `result of ${call.function.name}`);
  }
  if (message.tool_calls) return element("span", {}, message.role);
  const onchange = (event) => (message.role = event.target.value);
  const select = element("select", { ariaLabel: "Role", onchange }, ...options(["system", "user", "assistant"]));
  select.value = message.role;
  return select;
}

function view(message) {
  const onclick = () => {
    remove(message);
    byId("add").focus();
  };
  const parts = [element("div", { className: "row" }, heading(message), element("button", { onclick }, "Remove"))];
  if (message.reasoning_content) parts.push(element("div", { className: "reasoning" }, message.reasoning_content));
  if (message.role === "tool") parts.push(editor(message, "content", "Result", "Type the result, then send again"));
  else if (message.content || !message.tool_calls) parts.push(editor(message, "content", "Content"));
  for (const { function: called } of message.tool_calls ?? []) {
    parts.push(element("div", { className: "call" }, `calls ${called.name}`), editor(called, "arguments", "Arguments"));
  }
  return element("li", {}, ...parts);
}
