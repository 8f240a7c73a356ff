// One request in full: what it used, why it went where it did, and what was said.

import { conversation } from "./conversation.js";
import { card, facts, h, note, notice, numberColumn, table } from "./dom.js";
import { clock, count, money, plural, seconds, words } from "./format.js";
import { durationOf, missingReplicas, podName, status } from "./requests.js";

const WHO_FAILED = {
  rejected: "The gateway refused it.",
  client_error: "The server found fault with the request.",
  server_error: "The server failed, or could not be reached in time.",
  aborted: "The client left, or the server broke the connection. Envoy shows the two alike.",
};
const WHY_WAITED = {
  full: "every pod that could serve it was full",
  waking: "its pool was waking from zero",
  cache_room: "no pod had room in its cache for another conversation",
};
const WHY_FELL_BACK = {
  no_endpoint: "had no ready pod",
  waking: "was waking from zero",
  failing: "was failing",
  prompt_too_long: "had no pod with a context long enough",
  full: "was full",
};
const WHY_SPLIT = {
  cheaper: "that was cheaper",
  always: "its pool always splits",
  required: "its engine requires it",
  costlier: "a split would have cost more",
  may_retry: "Envoy might retry it, and a prefill serves only one try",
  too_slow: "the prefill would have outlasted the hold on its cache",
  no_prefiller: "no prefiller was ready and working",
  unsupported: "this kind of request cannot be split",
};
const PREFILL_ENDS = {
  ok: "was done",
  refused: "was refused as a bad request",
  failed: "failed",
  timed_out: "ran out of time",
  no_handle: "ended with no cache to hand over",
  abandoned: "was given up with the request",
};
const TERMS = {
  pending: "other prompts still to be read",
  uncached: "this prompt's uncached part",
  recompute: "the stall that it causes others",
  held: "the prompts of open requests",
  requests: "open requests",
  queue: "the engine's queue",
  adapter: "loading the adapter",
  slow: "the pod's slowness",
  turn: "its turn in the round",
};

// `listed` is the request as the list last had it, without bodies.
export function requestPanel(page, id, listed) {
  // A client may have given its own request the same id.
  const record = page.records.find((each) => each.id === id);
  if (record) return [details(record, page.currency), h("h3", {}, "Conversation"), conversation(record)];
  return [
    missingReplicas(page),
    notice("The recorder no longer has this request. recorder.perModel and recorder.failures keep more."),
    listed && details(listed, page.currency),
  ];
}

function details(record, currency) {
  const { usage, timings, outcome } = record;
  const detours = [whyItWaited(record), whyItFellBack(record), whyItWasSplit(record)].filter(Boolean);
  return [
    h("h3", {}, `${record.method} ${record.url}`),
    outcome in WHO_FAILED && note(WHO_FAILED[outcome], "bad"),
    outcome in WHO_FAILED && record.batch && note("This is one try at a batch's line. If the cause can pass, the line is tried again."),
    facts({
      "Status": status(record),
      "Error type": record.error_type,
      "Error code": record.error_code,
      "Tenant": record.tenant_name,
      "Key": record.key_name,
      "Model": record.model || "–",
      "Asked for": record.requested_model || "–",
      "Pool": record.pool,
      "Pod": record.endpoint && [...new Set([podName(record, record.endpoint), record.endpoint])].join(" at "),
      [usage?.source === "estimated" ? "Input tokens (estimated)" : "Input tokens"]: count(usage?.input),
      "Of those, cached": count(usage?.cached_input),
      "Output tokens": count(usage?.output),
      "Cost": money(record.cost_nanos, currency),
      "Arrived": clock(record.timestamp),
      "Queued": seconds(timings.queued_seconds),
      "First token": seconds(timings.first_token_seconds),
      [outcome === "open" ? "Open for" : "Duration"]: seconds(durationOf(record)),
    }),
    detours.map(([heading, text]) => [h("h3", {}, heading), h("p", {}, text)]),
    h("h3", {}, "Why this pod"),
    whyThisPod(record),
  ];
}

function whyItWaited({ wait_reason: reason, timings: { queued_seconds: queued } }) {
  const time = queued == null ? "" : ` for ${seconds(queued)}`;
  return reason && ["Why it waited", `It was queued${time}, because ${WHY_WAITED[reason] ?? words(reason)}.`];
}

function whyItFellBack({ fallback_reason: reason, requested_model: alias, model }) {
  return reason && ["Why it fell back", `The first choice of ${alias} ${WHY_FELL_BACK[reason] ?? words(reason)}, so it went to ${model}.`];
}

function whyItWasSplit(record) {
  const split = record.pick?.split;
  if (!split) return null;
  const why = WHY_SPLIT[split.reason] ?? words(split.reason);
  const costs = split.split_cost != null && ` In tokens of prefill, it costs ${count(split.split_cost)} split and ${count(split.whole_cost)} whole.`;
  if (!split.prefiller) return ["Why it was not split", [`One pod did it all, because ${why}.`, costs]];
  const result = split.result !== "" && ` After ${seconds(split.seconds)}, the prefill ${PREFILL_ENDS[split.result] ?? words(split.result)}.`;
  return ["Why it was split", [`Its prompt went to ${podName(record, split.prefiller)}, because ${why}.`, costs, result]];
}

function whyThisPod(record) {
  const { pick, endpoint, outcome, pool } = record;
  if (!pick) return note(pool ? `It went to ${pool}.` : `No pod ${outcome === "open" ? "has been picked yet" : "was picked"}.`);
  const nameOf = (address) => podName(record, address);
  const terms = [...new Set(pick.candidates.flatMap((candidate) => Object.keys(candidate.terms)))];
  const columns = [
    { title: "Pod", cell: ({ endpoint: address, rank }) => [nameOf(address), rank != null && ` rank ${rank}`], kind: "name id" },
    numberColumn("Cached tokens", (candidate) => candidate.matched_tokens, count),
    ...terms.map((term, at) => numberColumn(`${at ? "+ " : ""}${term}`, (candidate) => candidate.terms[term] ?? 0, count)),
    numberColumn("= Cost", (candidate) => candidate.cost, (cost) => h("b", {}, count(cost))),
  ];
  const mark = (candidate) => ({ class: candidate === pick.candidates[0] && "chosen" });
  return [
    h("p", {},
      `${nameOf(pick.endpoint)} was picked from ${plural(pick.considered, "pod")} (${pick.reason}). `,
      pick.rank != null && `The request went to its rank ${pick.rank}. `,
      pick.prompt_tokens > 0 && `It was thought to hold ${count(pick.matched_tokens)} of about ${count(pick.prompt_tokens)} prompt tokens. `,
      endpoint !== pick.endpoint && h("b", {}, `In the end ${nameOf(endpoint)} answered.`)),
    pick.candidates.length > 0 && card(table(columns, pick.candidates, mark)),
    terms.length > 0 && note([
      "The terms are costs, not counts or money. The lowest sum wins, among pods that are fit to serve. ",
      terms.map((term) => term in TERMS && [h("b", {}, term), `: ${TERMS[term]}. `]),
    ]),
  ];
}
