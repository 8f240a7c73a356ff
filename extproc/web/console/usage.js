// Usage over time, as four charts of the largest few and a table of all, which is also their legend.

import { chart, sum } from "./chart.js";
import { card, h, link, note, notice, numberColumn } from "./dom.js";
import { clock, compact, compactMoney, count, day, isoMinute, money, percent, recentMoment, seconds } from "./format.js";
import { listing } from "./listing.js";
import { linkTo } from "./view.js";

const OTHERS_COLOUR = "series-5";
const TABLE_ROWS = 10;
const MIN_LIVE_BUCKETS = 15;
const DAY_SECONDS = 86400;

const total = (field) => (rows) => sum(rows.map((row) => row[field] ?? 0));
const input = total("input_tokens");
const tokens = (rows) => input(rows) + total("output_tokens")(rows);
const firstToken = (rows) => total("first_token_micros")(rows) / total("first_tokens")(rows) / 1e6;
const cacheHits = (rows) => total("cached_input_tokens")(rows) / (input(rows) - total("cache_unknown_tokens")(rows));

export function usagePanel(usage, view) {
  const { by = "model", span = "live" } = view;
  const when = span === "live" ? "in the last three minutes" : "in this span";
  const content = usage.totals.length
    ? [charts(usage, span), card(totalsTable(usage, by, view))]
    : card(notice(`No usage ${when}. It shows here as requests finish.`));
  return [h("div", {}, gaps(usage).map((text) => note(text, "warn"))), content, note(scope(usage, by, span))];
}

function charts(usage, span) {
  const { rows, totals, charted, start, end, bucket_seconds: step, currency, priced } = usage;
  // A gateway that has only just started fills the width with what it has.
  const first = span === "live" ? Math.min(end - MIN_LIVE_BUCKETS * step, ...rows.map((row) => row.start)) : start;
  const times = Array.from({ length: (end - first) / step }, (_, index) => first + index * step);
  const drawn = [...charted.toSorted(), null].map((name) => ({
    colour: colourOf(name, charted),
    name: name == null ? "all others" : titleOf(totals.find((row) => row.name === name)),
    buckets: Map.groupBy(rows.filter((row) => row.name === name), (row) => row.start),
  })).filter(({ buckets }) => buckets.size);
  const plot = (title, measure, format, options) => chart({
    title, format, times, ...options,
    headline: format(measure(totals)),
    timeLabel: span === "month" ? day : clock,
    series: drawn.map((each) => ({ ...each, values: times.map((time) => measure(each.buckets.get(time) ?? [])) })),
  });
  const isCachePartial = total("cache_unknown_tokens")(totals) > 0;
  return h("div", { class: "charts" },
    plot("Tokens", tokens, compact, { stacked: true }),
    plot("Mean time to first token", firstToken, seconds),
    plot(`Input found in cache${isCachePartial ? ", where reported" : ""}`, cacheHits, percent, { ceiling: 1 }),
    plot(priced ? "Spend" : "Spend (no prices are set)", total("cost"), spendFormat(usage), {
      stacked: true,
      axisFormat: (nanos) => compactMoney(nanos, currency),
    }));
}

function totalsTable(usage, by, view) {
  const figure = (title, measure, format) => numberColumn(title, (row) => measure([row]), format);
  const name = (row) => [
    h("span", { class: `swatch ${colourOf(row.name, usage.charted)}` }),
    link(linkTo({ tab: "requests", [by === "tenant" ? "tenant" : "search"]: row.name }), titleOf(row)),
  ];
  return listing({
    name: `${by}s`,
    view,
    rows: usage.totals.toSorted((a, b) => tokens([b]) - tokens([a])),
    wordsOf: (row) => [row.name, row.title],
    pageRows: TABLE_ROWS,
    columns: [
      { title: by === "model" ? "Model" : "Tenant", cell: name, sortBy: titleOf, kind: "name" },
      figure("Requests", total("requests"), count),
      figure("Errors", total("errors"), count),
      figure(refusedTitle(usage, view), total("refusals"), count),
      figure("Input tokens", input, count),
      figure("Output tokens", total("output_tokens"), count),
      figure("First token", firstToken, seconds),
      figure("Cache hits", cacheHits, percent),
      figure("Spend", total("cost"), spendFormat(usage)),
    ],
  });
}

// Refusals are counted in memory, so they may cover less than the ledger's figures beside them.
const refusedTitle = ({ start, counting_since: since }, { span = "live" }) =>
  (span !== "live" && since > start ? `Refused since ${recentMoment(since)}` : "Refused");
const titleOf = (row) => row.title || "(none)";
const spendFormat = ({ priced, currency }) => (nanos) => (priced || nanos ? money(nanos, currency) : "–");

// By name, so that trading places does not swap two colours.
const colourOf = (name, charted) => (charted.includes(name) ? `series-${charted.toSorted().indexOf(name)}` : OTHERS_COLOUR);

function gaps({ start, end, retention_days: kept, replicas_without_usage: noUsage, replicas_without_refusals: noRefusals }) {
  return [
    noUsage.length > 0 && `Partial: this lacks the usage of ${noUsage.join(", ")}, which did not answer.`,
    !noUsage.length && noRefusals.length > 0 && `Partial: Refused lacks ${noRefusals.join(", ")}, which did not answer.`,
    kept * DAY_SECONDS < end - start && `Partial: the ledger keeps only ${kept} days.`,
  ].filter(Boolean);
}

function scope({ start, counting_since: since }, by, span) {
  if (span === "live") {
    const restart = since > start ? ` A replica has been counting only since ${clock(since)}.` : "";
    return `Requests that ended in the last three minutes, from the memory of the replicas that are running.${restart}`;
  }
  return [
    `Requests that arrived from ${isoMinute(start).replace("T", " ")} UTC until now, as in `,
    h("code", {}, `extproc usage --since ${isoMinute(start)} --by ${by}`),
    ". The ledger has no refusals: those are only what the replicas that are running have counted.",
  ];
}
