// Usage over time, as four charts and a table that is also their legend.

import { chart, sum } from "./chart.js";
import { h, notice, table } from "./dom.js";
import { clock, compact, count, day, money, percent, seconds } from "./format.js";

const COLOURS = 6;
const MAX_TABLE_ROWS = 20;
const MIN_LIVE_BUCKETS = 15;

const total = (field) => (rows) => sum(rows.map((row) => row[field]));
const ratio = (above, below) => (rows) => total(above)(rows) / total(below)(rows);
const tokens = (rows) => total("input_tokens")(rows) + total("output_tokens")(rows);
const firstToken = (rows) => ratio("first_token_micros", "first_tokens")(rows) / 1e6;
const cacheHits = ratio("cached_input_tokens", "input_tokens");

export function usagePanel({ rows, start, end, bucket_seconds: step, currency, priced }, { by, span }) {
  if (!rows.length) {
    const when = span === "live" ? "in the last three minutes" : "in this span";
    return h("div", { class: "card" }, notice(`No usage ${when}. It shows here as requests finish.`));
  }
  // A gateway that has only just started fills the width with what it has.
  const first = span === "live" ? Math.min(end - MIN_LIVE_BUCKETS * step, rows[0].start) : start;
  const times = Array.from({ length: (end - first) / step }, (_, index) => first + index * step);
  const groups = groupsOf(rows);
  const spend = (nanos) => (priced || nanos ? money(nanos, currency) : "–");
  const drawn = [...Map.groupBy(groups, (group) => group.colour)].map(([colour, members]) => ({
    colour,
    name: members.length > 1 ? "all others" : members[0].name,
    buckets: Map.groupBy(members.flatMap((group) => group.rows), (row) => row.start),
  })).sort((a, b) => a.colour.localeCompare(b.colour));

  const plot = (title, measure, format, options) => chart({
    title, format, times, ...options,
    headline: format(measure(rows)),
    timeLabel: span === "month" ? day : clock,
    series: drawn.map((each) => ({ ...each, values: times.map((time) => measure(each.buckets.get(time) ?? [])) })),
  });
  const figure = (heading, measure, format) => [heading, (group) => format(measure(group.rows)), "number"];
  const columns = [
    [by === "model" ? "Model" : "Tenant", (group) => [h("span", { class: `swatch ${group.colour}` }), group.name]],
    figure("Requests", total("requests"), count),
    figure("Errors", total("errors"), count),
    figure("Input tokens", total("input_tokens"), count),
    figure("Output tokens", total("output_tokens"), count),
    figure("First token", firstToken, seconds),
    figure("Cache hits", cacheHits, percent),
    figure("Spend", total("cost"), spend),
  ];
  return [
    h("div", { class: "charts" },
      plot("Tokens", tokens, compact, { stacked: true }),
      plot("Mean time to first token", firstToken, seconds),
      plot("Input tokens found in cache", cacheHits, percent, { ceiling: 1 }),
      plot(priced ? "Spend" : "Spend (no prices are set)", total("cost"), spend, { stacked: true })),
    h("div", { class: "card" },
      table(columns, groups.slice(0, MAX_TABLE_ROWS)),
      groups.length > MAX_TABLE_ROWS && notice(`The largest of ${groups.length}. \`extproc usage\` lists all.`)),
  ];
}

// Largest first. The largest few take their colours by name, so that trading places does not swap them.
function groupsOf(rows) {
  const groups = [...Map.groupBy(rows, (row) => row.name)].map(([name, own]) => ({ name, rows: own }));
  groups.sort((a, b) => tokens(b.rows) - tokens(a.rows));
  const largest = groups.slice(0, COLOURS - 1).map((group) => group.name).sort();
  return groups.map(({ name, rows: own }) => ({
    name: name || "(none)",
    rows: own,
    colour: `series-${largest.includes(name) ? largest.indexOf(name) : COLOURS - 1}`,
  }));
}
