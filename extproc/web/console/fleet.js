// The summary in the top bar, the pools' pods, and the batches.

import { badge, h, notice, table } from "./dom.js";
import { count, percent, plural } from "./format.js";

const BATCH_TONES = { completed: "good", failed: "bad", expired: "warn", cancelled: "dim", cancelling: "warn" };

export function summary({ endpoints, replicas, valkey_up, open_requests, queued_requests, config_ok }) {
  const here = replicas > 1 ? " on this one" : "";
  const facts = [plural(endpoints.length, "endpoint"), plural(replicas, "replica")];
  return [
    h("span", { class: "dim" }, [...facts, `${open_requests} open, ${queued_requests} queued${here}`].join(" · ")),
    endpoints.some((endpoint) => endpoint.simulated) && badge("Simulated model servers", "warn"),
    valkey_up === false && badge("Valkey is unreachable", "bad"),
    !config_ok && badge("The config file did not reload: see the log", "bad"),
  ];
}

export function fleetPanel({ pools, endpoints }) {
  if (!pools.length) return notice("There are no pools. Give --endpoint, or list pools in the config.");
  const membersOf = (pool) => endpoints.filter((endpoint) => endpoint.pool === pool);
  const empty = pools.filter((pool) => !membersOf(pool).length);
  const columns = [
    ["Pool", (endpoint) => endpoint.pool],
    ["Pod", (endpoint) => h("span", { class: "id", title: endpoint.address }, endpoint.name || endpoint.address)],
    ["Health", health],
    ["Open", (endpoint) => count(endpoint.requests), "number"],
    ["Waiting", (endpoint) => count(endpoint.waiting), "number"],
    ["KV cache", cacheUse],
    ["Models", (endpoint) => endpoint.models.join(", ") || "none listed"],
  ];
  return [
    endpoints.length > 0 && table(columns, pools.flatMap(membersOf)),
    empty.map((pool) => notice(`The pool ${pool} has no ready pod. \`extproc doctor\` can say why.`)),
  ];
}

function health({ health: state, problem, cordoned, full, reports_load }) {
  const words = new Set([state === "healthy" ? "" : state, problem.replaceAll("_", " ")].filter(Boolean));
  if (words.size) return badge([...words].join(": "), state === "ejected" ? "bad" : "warn");
  if (cordoned || full) return badge(cordoned ? "cordoned" : "full", "warn");
  return reports_load ? badge("healthy", "good") : badge("no metrics", "dim");
}

function cacheUse({ cache_use: use }) {
  return [use != null && h("progress", { value: use, "aria-label": "KV cache in use" }), percent(use)];
}

export function batchesPanel({ data }) {
  if (!data.length) return notice("No batches yet. Tenants create them with POST /v1/batches.");
  return data.map(({ id, tenant, status, request_counts: counts }) => {
    const { total = 0, completed = 0, failed = 0 } = counts ?? {};
    return h("div", { class: "batch" },
      h("span", { class: "id" }, id),
      h("span", { class: "number" }, badge(status.replace("_", " "), BATCH_TONES[status] ?? "series-0")),
      h("progress", { value: completed + failed, max: total || 1, "aria-label": `Progress of ${id}` }),
      h("span", { class: "dim" }, tenant),
      h("span", { class: "dim" }, `${count(completed + failed)} of ${plural(total, "line")}`, failed > 0 && `, ${count(failed)} failed`));
  });
}
