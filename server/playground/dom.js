// Every node is built here, from text and never from markup, so no reply can become part of the page.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

export const options = (names) => names.map((name) => element("option", { value: name }, name));
