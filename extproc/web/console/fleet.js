// The summary in the top bar, and the pools, their pods and the providers.

import { sum } from "./chart.js";
import { aside, badge, card, h, link, notice, numberColumn, table } from "./dom.js";
import { count, percent, plural, words } from "./format.js";
import { byName, listing } from "./listing.js";
import { linkTo } from "./view.js";

const POOL_ROWS = 6;
const MODELS_SHOWN = 3;
const CONDITIONS = ["unreachable", "sick", "sound"];
const ROLES = { prefill: "prefills", decode: "decodes", both: "prefills and decodes" };
const WHY = new Map(Object.entries({
  unreachable: "Nothing takes a connection at its address.",
  silent: "It takes requests and does not answer them.",
  resetting: "It breaks off its replies.",
  errors: "It answers with server errors.",
  turning_away: "It turns requests away with 429 or 503.",
  unknown_to_envoy: "Envoy does not know its address yet.",
  asleep: "Its engine is asleep.",
  slow: "It generates more slowly than its peers.",
  ramping: "It is being eased in.",
  cordoned: "It has been taken out of use.",
}));

export function summary({ pools, providers, simulated, replicas, valkey_up, open_requests, queued_requests, config_ok }) {
  const pods = (field) => sum(pools.map((pool) => pool[field]));
  const here = replicas > 1 ? " on this one" : "";
  const load = `${count(open_requests)} open, ${count(queued_requests)} queued${here}`;
  const alarm = (number, text, tone) => number > 0 && link(linkTo({ tab: "fleet" }), badge(`${count(number)} ${text}`, tone));
  return [
    h("span", { class: "dim" }, [plural(pods("pods"), "pod"), plural(replicas, "replica"), load].join(" · ")),
    alarm(pods("unreachable"), "unreachable", "bad"),
    alarm(pods("sick"), "sick", "bad"),
    alarm(pools.filter(isWaking).length, "waking", "warn"),
    alarm(providers.filter(({ failing }) => failing.length).length, "provider failing", "bad"),
    simulated && badge("Simulated model servers", "warn"),
    valkey_up === false && badge("Valkey is unreachable: live figures and limits lack the other replicas", "bad"),
    !config_ok && badge("The config file did not reload: see the log", "bad"),
  ];
}

const isWaking = (pool) => pool.at_zero && pool.demand > 0;
const troubleOf = (pool) => (pool.pods ? (pool.unreachable + pool.sick) / pool.pods : Number(!pool.at_zero || isWaking(pool)));

export function poolsTable({ pools }, view) {
  if (!pools.length) return notice("There are no pools. Give --endpoint, or list pools in the config.");
  const name = (pool) => link(linkTo({ tab: "fleet", pool: pool.name }), pool.name);
  return listing({
    name: "pools",
    view,
    rows: pools.toSorted((a, b) => troubleOf(b) - troubleOf(a)),
    pageRows: POOL_ROWS,
    attributesOf: (pool) => ({ class: pool.name === view.pool && "chosen" }),
    columns: [
      { title: "Pool", cell: name, sortBy: (pool) => pool.name, kind: "name" },
      { title: "State", cell: poolState, kind: "text long" },
      numberColumn("Pods", (pool) => pool.pods, count),
      numberColumn("Demand", (pool) => pool.demand, count),
    ],
  });
}

function poolState(pool) {
  if (isWaking(pool)) return [badge("waking", "warn"), aside("It is wanted, and no pod is ready yet.")];
  if (pool.at_zero) return badge("scaled to zero", "dim");
  if (!pool.pods) return [badge("no ready pod", "bad"), aside([h("code", {}, "extproc doctor"), " can say why."])];
  if (!troubleOf(pool)) return badge("serving", "good");
  return ["unreachable", "sick"].map((kind) => pool[kind] > 0 && badge(`${count(pool[kind])} ${kind}`, "bad"));
}

export function fleetPanel(fleet, view) {
  const pods = fleet.endpoints.filter((pod) => !view.pool || pod.pool === view.pool);
  const everyPool = link(linkTo({ ...view, pool: "", pods_page: "" }), "Show every pool");
  return [
    h("div", { class: "columns" }, card(poolsTable(fleet, view)), fleet.providers.length > 0 && card(providersTable(fleet))),
    h("h3", {}, view.pool ? [`Pods of ${view.pool} `, everyPool] : "Pods"),
    card(pods.length ? podsTable(pods, view) : notice("No pod is ready.")),
  ];
}

function providersTable({ providers }) {
  const state = ({ failing }) =>
    (failing.length ? [badge("failing", "bad"), aside(failing.join(", "))] : badge("not failing", "good"));
  return table([
    { title: "Provider", cell: ({ name, host }) => [name, aside(host)], kind: "name" },
    { title: "State", cell: state, kind: "text" },
    { title: "Models", cell: ({ models }) => models.join(", ") || "in no alias", kind: "text" },
  ], providers);
}

function podsTable(pods, view) {
  const splitPools = new Set(pods.filter((pod) => pod.role !== "decode").map((pod) => pod.pool));
  const urgency = (pod) => CONDITIONS.indexOf(pod.condition) * 2 + !(pod.problem || pod.cordoned);
  const name = (pod) => [h("span", { class: "id" }, pod.name), pod.name !== pod.address && aside(pod.address), ranks(pod)];
  const pool = (pod) => [pod.pool, splitPools.has(pod.pool) && aside(ROLES[pod.role])];
  return listing({
    name: "pods",
    view,
    rows: pods.toSorted((a, b) => urgency(a) - urgency(b) || a.pool.localeCompare(b.pool) || byName(a, b)),
    wordsOf: (pod) => [pod.name, pod.address, pod.pool, pod.role, healthOf(pod).text, ...pod.models],
    columns: [
      { title: "Pod", cell: name, sortBy: (pod) => pod.name, kind: "name pod" },
      { title: "Pool", cell: pool, sortBy: (pod) => pod.pool, kind: "text" },
      { title: "Health", cell: health, sortBy: urgency, kind: "text long" },
      numberColumn("Open", (pod) => pod.requests, count),
      numberColumn("Waiting", (pod) => pod.waiting, count),
      numberColumn("KV cache", (pod) => pod.cache_use, cacheUse),
      { title: "Models", cell: (pod) => models(pod, view), kind: "text long" },
    ],
  });
}

function healthOf({ condition, health: state, problem, cordoned, full, reports_load }) {
  if (condition === "unreachable") {
    const why = problem === "unreachable" ? WHY.get(problem) : "It does not answer probes.";
    return { text: "unreachable", tone: "bad", why };
  }
  const signs = [...new Set([state === "healthy" ? "" : state, problem, cordoned ? "cordoned" : ""])].filter(Boolean);
  if (signs.length) {
    const why = signs.flatMap((sign) => WHY.get(sign) ?? []).join(" ");
    return { text: signs.map(words).join(": "), tone: condition === "sick" ? "bad" : "warn", why };
  }
  if (full) return { text: "full", tone: "warn" };
  return reports_load ? { text: "healthy", tone: "good" } : { text: "up, no metrics", tone: "dim" };
}

function health(pod) {
  const { text, tone, why } = healthOf(pod);
  return [badge(text, tone), why != null && aside(`${why}${pod.is_out ? " It gets only what no other pod can take." : ""}`)];
}

function ranks(pod) {
  const lines = pod.ranks.map(({ requests, waiting, cache_use: use }, rank) =>
    aside(`Rank ${rank}: ${count(requests)} open, ${count(waiting)} waiting, ${percent(use)} of its cache`));
  return lines.length > 0 && h("details", {}, h("summary", {}, plural(lines.length, "rank")), lines);
}

const cacheUse = (use) => [use != null && h("progress", { value: use, "aria-label": "KV cache in use" }), percent(use)];

// Of a pod with many adapters, those that were searched for come first.
function models({ models: names }, { search = "" }) {
  const isSought = (name) => name.toLowerCase().includes(search.trim().toLowerCase());
  const shown = names.toSorted((a, b) => isSought(b) - isSought(a)).slice(0, MODELS_SHOWN);
  return [shown.join(", ") || "none listed", names.length > shown.length && aside(`and ${count(names.length - shown.length)} more`)];
}
