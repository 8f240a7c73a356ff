// A table with search, sort and paging, all of which are kept in the view.

import { h, link, notice, table } from "./dom.js";
import { count } from "./format.js";
import { linkTo } from "./view.js";

const PAGE_ROWS = 25;
const byText = new Intl.Collator("en", { numeric: true }).compare;

export const matches = (view, words) => words.join("\n").toLowerCase().includes((view.search ?? "").trim().toLowerCase());
export const byName = (a, b) => byText(a.name, b.name);

// `rows` are in their natural order. A column with `sortBy(row)` can be sorted, and one row's `wordsOf` searched.
export function listing({ name, view, rows, columns, wordsOf, attributesOf, pageRows = PAGE_ROWS }) {
  const found = wordsOf ? rows.filter((row) => matches(view, wordsOf(row))) : rows;
  if (!found.length) return notice(`None of the ${count(rows.length)} ${name} matches.`);
  const changed = (sort, page) => linkTo({ ...view, [`${name}_sort`]: sort, [`${name}_page`]: page });
  const sort = view[`${name}_sort`] ?? "";
  const isDescending = sort.startsWith("-");
  const sortedBy = columns.find((column) => column.sortBy && column.title === sort.replace(/^-/, ""));
  const sorted = sortedBy ? sortedRows(found, sortedBy.sortBy, isDescending) : found;

  const headed = columns.map((column) => {
    if (!column.sortBy) return column;
    const wouldDescend = column === sortedBy ? !isDescending : column.kind === "number";
    return {
      ...column,
      heading: link(changed(`${wouldDescend ? "-" : ""}${column.title}`), column.title),
      order: column === sortedBy && (isDescending ? "descending" : "ascending"),
    };
  });
  const pages = Math.ceil(found.length / pageRows);
  const page = Math.min(pages, Math.max(1, parseInt(view[`${name}_page`]) || 1));
  const start = (page - 1) * pageRows;
  const shown = sorted.slice(start, start + pageRows);
  const turn = (text, to) => (to < 1 || to > pages || to === page ? h("a", {}, text) : link(changed(sort, to), text));
  return [
    table(headed, shown, attributesOf),
    found.length !== shown.length && h("footer", {},
      h("span", {}, `${count(start + 1)}–${count(start + shown.length)} of ${count(found.length)} ${name}`),
      turn("First", 1), turn("Previous", page - 1), turn("Next", page + 1), turn("Last", pages)),
  ];
}

// What is unknown comes last, either way.
function sortedRows(rows, valueOf, isDescending) {
  const isKnown = (value) => value != null && !Number.isNaN(value);
  const compare = (a, b) => (typeof a === "string" ? byText(a, b) : a - b) * (isDescending ? -1 : 1);
  return rows
    .map((row) => ({ row, value: valueOf(row) }))
    .sort((a, b) => (isKnown(a.value) && isKnown(b.value) ? compare(a.value, b.value) : isKnown(b.value) - isKnown(a.value)))
    .map(({ row }) => row);
}
