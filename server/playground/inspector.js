// Shows a reply's trace: its prompt, and its tokens by step.

import { byId, element } from "./dom.js";

const shown = (token) => token.replaceAll("\n", "↵");
let counts;

export function begin(prompt) {
  counts = { sampled: 0, drafted: 0, forced: 0 };
  byId("prompt").textContent = prompt;
  byId("steps").replaceChildren();
  byId("overruled").tBodies[0].replaceChildren();
  byId("overruled").hidden = true;
}

export function add({ token, kind, step, wanted }) {
  const steps = byId("steps");
  if (steps.lastChild?.value !== step) steps.append(element("li", { value: step }));
  if (kind === "conflict") {
    steps.lastChild.append(element("span", { className: kind }, `wanted ${shown(wanted ?? "nothing")}`));
    return;
  }
  const chip = element("span", { className: kind, title: kind }, shown(token));
  steps.lastChild.append(chip);
  if (wanted !== null) {
    chip.classList.add("overruled");
    chip.title += `; the model wanted ${JSON.stringify(wanted)}`;
    const cells = [step, JSON.stringify(wanted), JSON.stringify(token)].map((text) => element("td", {}, text));
    byId("overruled").tBodies[0].append(element("tr", {}, ...cells));
    byId("overruled").hidden = false;
  }
  counts[kind] += 1;
  const total = counts.sampled + counts.drafted + counts.forced;
  const kinds = Object.entries(counts).map(([name, count]) => `${count} ${name}`).join(", ");
  const rate = (total / Math.max(step, 1)).toFixed(1);
  byId("summary").textContent = `${total} tokens in ${step} steps: ${rate} tokens per step (${kinds})`;
}
