// Shows a reply's conflicts and schema notes.

import { byId, element } from "./dom.js";

const OUTCOMES = {
  respelled: "written in the valid spelling",
  completed: "the model added the missing part",
  dropped: "the extra key was left out",
  corrected: "once told, the model wrote a valid value",
  withdrawn: "once told, the model made no such call",
  failed: "no valid value was delivered",
};

const place = ({ tool, path }) => `${tool ?? "the answer"} ${path}`;

function show(id, entries) {
  const row = ([term, text]) => [element("dt", {}, term), element("dd", {}, text)];
  const card = (entry) => element("li", {}, element("dl", {}, ...Object.entries(entry).flatMap(row)));
  byId(id).querySelector("ul").replaceChildren(...entries.map(card));
  byId(id).hidden = entries.length === 0;
}

export function showConflicts(conflicts) {
  const describe = (conflict) => ({
    in: place(conflict),
    wanted: JSON.stringify(conflict.wanted),
    rule: `${conflict.keyword}: ${conflict.message}`,
    outcome: `${conflict.outcome}: ${OUTCOMES[conflict.outcome]}`,
    ...(conflict.delivered !== null && { delivered: JSON.stringify(conflict.delivered) }),
  });
  show("conflicts", conflicts.map(describe));
}

export function showNotes(notes) {
  const describe = (note) => ({ in: place(note), keyword: note.keyword, [note.action.replace("_", " ")]: note.message });
  show("notes", notes.map(describe));
}
