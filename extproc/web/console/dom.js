// Builds the page from nodes. Strings only ever become text or attribute values, never markup.

const SVG_TAGS = new Set(["svg", "g", "rect", "line", "path", "text", "title"]);
const isGiven = (value) => value != null && value !== false;

export function h(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) if (isGiven(value)) node.setAttribute(name, value);
  node.append(...children.flat(Infinity).filter(isGiven));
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
  if (present.open) wanted.open = true; // a <details> stays as its reader left it
  for (const name of present.getAttributeNames()) if (!wanted.hasAttribute(name)) present.removeAttribute(name);
  for (const { name, value } of wanted.attributes) present.setAttribute(name, value);
  patchChildren(present, wanted);
}

export const notice = (text, tone = "") => h("p", { class: `notice ${tone}` }, text);
export const note = (text, tone = "dim") => h("p", { class: `note ${tone}` }, text);
export const badge = (text, tone) => h("span", { class: `badge ${tone}` }, text);
export const card = (...content) => h("div", { class: "card" }, content);
export const link = (href, ...content) => h("a", { href }, content);
export const aside = (text) => h("small", {}, text);

export function facts(values) {
  const given = Object.entries(values).filter(([, value]) => value);
  return h("dl", { class: "card" }, given.map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value))));
}

export const numberColumn = (title, valueOf, format) =>
  ({ title, cell: (row) => format(valueOf(row)), sortBy: valueOf, kind: "number" });

// A column is {title, cell(row), kind}, where `kind` is a class. `attributesOf(row)` is for the row's element.
export function table(columns, rows, attributesOf = () => ({})) {
  const headings = columns.map(({ title, heading, kind, order }) =>
    h("th", { class: kind, scope: "col", "aria-sort": order }, heading ?? title));
  const cellsOf = (row) => columns.map(({ title, cell, kind }) => h("td", { class: kind, "data-title": title }, cell(row)));
  const lines = rows.map((row) => h("tr", attributesOf(row), cellsOf(row)));
  return h("table", {}, h("thead", {}, h("tr", {}, headings)), h("tbody", {}, lines));
}
