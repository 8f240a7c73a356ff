// The list of recent requests, and one request in full.

import { conversation } from "./conversation.js";
import { badge, h, notice, table } from "./dom.js";
import { clock, count, money, plural, seconds } from "./format.js";

const TONES = { ok: "good", open: "series-0", server_error: "bad" };

export function requestsPanel({ records, unreachable_replicas: silent }, { model, tenant, id, state }) {
  const columns = [
    ["Time", (record) => h("button", { "aria-label": `Open ${record.id}` }, clock(record.timestamp))],
    ["Status", status],
    ["Tenant", (record) => record.tenant],
    ["Model", (record) => record.model || "–"],
    ["Path", (record) => [record.url, record.batch && " (batch)"]],
    ["Endpoint", (record) => record.endpoint || "–", "id"],
    ["Input", (record) => count(record.usage?.input), "number"],
    ["Output", (record) => count(record.usage?.output), "number"],
    ["First token", (record) => seconds(record.timings.first_token_seconds), "number"],
    ["Duration", (record) => seconds(record.timings.duration_seconds), "number"],
  ];
  const whyEmpty = model || tenant || id || state !== "all"
    ? "No recorded request matches. Names and ids must be whole."
    : "No requests yet. Send one through the gateway and it shows here.";
  return [
    records.length ? table(columns, records.toReversed(), (record) => ({ "data-id": record.id })) : notice(whyEmpty),
    silent.length > 0 && notice(`Missing the records of ${silent.join(", ")}: no answer.`, "bad"),
  ];
}

function status({ outcome, status_code: code, error_code: error }) {
  const words = [code ?? "open", error !== String(code) && error?.replaceAll("_", " ")];
  return badge(words.filter(Boolean).join(" "), TONES[outcome] ?? "warn");
}

export function requestDetail(record, currency, { hasBodies = true } = {}) {
  const { usage, timings } = record;
  return [
    h("h3", {}, `${record.method} ${record.url}`),
    facts({
      "Status": status(record),
      "Tenant": record.tenant,
      "Model": record.model || "–",
      "Asked for": record.requested_model || "–",
      [usage?.source === "estimated" ? "Input tokens (estimated)" : "Input tokens"]: count(usage?.input),
      "Of those, cached": count(usage?.cached_input),
      "Output tokens": count(usage?.output),
      "Cost": money(record.cost_nanos, currency),
      "Arrived": clock(record.timestamp),
      "Queued": seconds(timings.queued_seconds),
      "First token": seconds(timings.first_token_seconds),
      "Duration": seconds(timings.duration_seconds),
    }),
    h("h3", {}, "Why this pod"),
    whyThisPod(record),
    hasBodies && [h("h3", {}, "Conversation"), conversation(record)],
  ];
}

function facts(values) {
  const pairs = Object.entries(values).map(([name, value]) => h("div", {}, h("dt", {}, name), h("dd", {}, value)));
  return h("dl", { class: "card" }, pairs);
}

function whyThisPod({ pick, endpoint, outcome }) {
  if (!pick) return h("p", { class: "dim" }, outcome === "open" ? "This shows when the request ends." : "No pod was picked.");
  const terms = [...new Set(pick.candidates.flatMap((candidate) => Object.keys(candidate.terms)))];
  const columns = [
    ["Endpoint", (candidate) => candidate.endpoint, "id"],
    ["Cached tokens", (candidate) => count(candidate.matched_tokens), "number"],
    ...terms.map((term) => [term, (candidate) => count(candidate.terms[term] ?? 0), "number"]),
    ["Cost", (candidate) => h("b", {}, count(candidate.cost)), "number"],
  ];
  const mark = (candidate) => ({ class: candidate.endpoint === pick.endpoint ? "chosen" : "" });
  return [
    h("p", {},
      `${pick.endpoint} was picked from ${plural(pick.considered, "endpoint")} (${pick.reason}). `,
      pick.prompt_tokens > 0 && `It was thought to hold ${count(pick.matched_tokens)} of about ${count(pick.prompt_tokens)} prompt tokens. `,
      pick.candidates.length > 1 && "The lowest cost wins, among pods that are fit to take the request. ",
      endpoint !== pick.endpoint && h("b", {}, `In the end ${endpoint} answered.`)),
    pick.candidates.length > 0 && h("div", { class: "card" }, table(columns, pick.candidates, mark)),
  ];
}
