// Builds the page from nodes. Strings only ever become text or attribute values, never markup.

const SVG_TAGS = new Set(["svg", "g", "rect", "line", "path", "text", "title"]);

export function h(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return node;
}

// Changes only what differs, so that focus, selection, scrolling and tooltips outlive a refresh.
export function show(target, ...content) {
  patchChildren(target, h("div", {}, content));
}

function patchChildren(target, wanted) {
  const children = [...wanted.childNodes];
  while (target.childNodes.length > children.length) target.lastChild.remove();
  children.forEach((child, index) => {
    const present = target.childNodes[index];
    if (!present) target.append(child);
    else if (present.nodeName !== child.nodeName) present.replaceWith(child);
    else if (!present.isEqualNode(child)) patch(present, child);
  });
}

function patch(present, wanted) {
  if (present.nodeType === Node.TEXT_NODE) {
    present.data = wanted.data;
    return;
  }
  for (const name of present.getAttributeNames()) if (!wanted.hasAttribute(name)) present.removeAttribute(name);
  for (const { name, value } of wanted.attributes) present.setAttribute(name, value);
  patchChildren(present, wanted);
}

export const notice = (text, tone = "") => h("p", { class: `notice ${tone}` }, text);
export const badge = (text, tone) => h("span", { class: `badge ${tone}` }, text);

// A column is [heading, cell(row), class]. `attributesOf(row)` is for the row's element.
export function table(columns, rows, attributesOf = () => ({})) {
  const headings = columns.map(([heading, , kind = ""]) => h("th", { class: kind, scope: "col" }, heading));
  const cellsOf = (row) => columns.map(([, cell, kind = ""]) => {
    const content = cell(row);
    const mayBeCut = typeof content === "string" && content.length > 30;
    return h("td", { class: kind, ...(mayBeCut && { title: content }) }, content);
  });
  const lines = rows.map((row) => h("tr", attributesOf(row), cellsOf(row)));
  return h("table", {}, h("thead", {}, h("tr", {}, headings)), h("tbody", {}, lines));
}
