// Asks for the token where one is needed, and keeps each panel fresh.

import { notice, show } from "./dom.js";
import { batchesPanel, fleetPanel, summary } from "./fleet.js";
import { requestDetail, requestsPanel } from "./requests.js";
import { usagePanel } from "./usage.js";

const REFRESH_MS = 1500;
const LEDGER_REFRESH_MS = 20000;
const TIMEOUT_MS = 15000;

const $ = (selector) => document.querySelector(selector);
const optionsOf = (form) => Object.fromEntries([...new FormData($(form))].map(([name, value]) => [name, value.trim()]));
let currency = "usd";
let listed = [];

async function get(path, query = {}) {
  const token = sessionStorage.getItem("token");
  const reply = await fetch(`${path}?${new URLSearchParams(query)}`, {
    headers: token ? { authorization: `Bearer ${token}` } : {},
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (reply.ok) return reply.json();
  if (reply.status === 401 && token === sessionStorage.getItem("token")) askForToken(token);
  const message = (await reply.json().catch(() => null))?.error?.message ?? `The sidecar answered ${reply.status}.`;
  throw Object.assign(new Error(message), { status: reply.status });
}

function askForToken(refused) {
  sessionStorage.removeItem("token");
  if (refused) $("#token-trouble").textContent = "That token was not accepted.";
  $("dialog").close();
  $("main").hidden = $("#summary").hidden = $("#trouble").hidden = true;
  $("#sign-in").hidden = false;
  $("#token").focus();
}

// Gives a function that refreshes the panel at once. An answer that a later question has overtaken is dropped.
function panel(selector, load, { every = () => REFRESH_MS, isHeld = () => false } = {}) {
  let timer, latest = 0;
  async function refresh() {
    const mine = ++latest;
    clearTimeout(timer);
    const content = await load().catch((error) => {
      if (error.status) return notice(error.message, error.status === 404 ? "" : "bad");
      return $(selector).hasChildNodes() ? null : notice("No answer yet.");
    });
    if (mine !== latest) return;
    if (content) show($(selector), content);
    timer = setTimeout(tick, every());
  }
  function tick() {
    const paused = document.hidden || !$("#sign-in").hidden || $("#pause").ariaPressed === "true";
    if (paused || isHeld()) timer = setTimeout(tick, REFRESH_MS);
    else refresh();
  }
  return refresh;
}

const refreshFleet = panel("#fleet", async () => {
  const state = await get("console/fleet").catch((error) => {
    $("#trouble").textContent = error.status ? error.message : "The sidecar does not answer. Trying again.";
    $("#trouble").hidden = error.status === 401;
    throw error;
  });
  currency = state.currency;
  $("#trouble").hidden = true;
  $("main").hidden = $("#summary").hidden = false;
  show($("#summary"), summary(state));
  return fleetPanel(state);
});

const refreshUsage = panel("#usage", async () => {
  const options = optionsOf("#usage-options");
  return usagePanel(await get("console/usage", options), options);
}, { every: () => (optionsOf("#usage-options").span === "live" ? REFRESH_MS : LEDGER_REFRESH_MS) });

const refreshRequests = panel("#requests", async () => {
  const options = optionsOf("#request-options");
  const page = await get("requests", { ...options, limit: 50, bodies: false });
  listed = page.records;
  return requestsPanel(page, options);
}, { isHeld: () => $("dialog").open || $("#requests tbody:hover, #requests tbody :focus-visible") });

const refreshBatches = panel("#batches", async () => batchesPanel(await get("batches", { limit: 10 })));

const refreshDetail = panel("#detail", async () => {
  const id = $("#detail-title").textContent;
  // A client may have given its own request the same id.
  const isIt = (record) => record.id === id;
  const record = (await get("requests", { id })).records.find(isIt);
  $("#detail").dataset.outcome = record?.outcome;
  if (record) return requestDetail(record, currency);
  const gone = notice("Newer requests have pushed this one out of the recorder. recorder.perModel keeps more.");
  return [gone, listed.filter(isIt).map((each) => requestDetail(each, currency, { hasBodies: false }))];
}, { isHeld: () => !$("dialog").open || $("#detail").dataset.outcome !== "open" });

function refreshAll() {
  for (const refresh of [refreshFleet, refreshUsage, refreshRequests, refreshBatches]) refresh();
}

$("#requests").addEventListener("click", ({ target }) => {
  const id = target.closest("[data-id]")?.dataset.id;
  if (!id) return;
  $("#detail-title").textContent = id;
  $("#detail").replaceChildren();
  $("dialog").showModal();
  refreshDetail();
});
$("#sign-in").addEventListener("submit", () => {
  sessionStorage.setItem("token", $("#token").value.trim());
  $("#sign-in").reset();
  $("#sign-in").hidden = true;
  refreshAll();
});
for (const form of document.querySelectorAll("form:not([method])")) {
  form.addEventListener("submit", (event) => event.preventDefault());
}
$("#pause").addEventListener("click", ({ target }) => (target.ariaPressed = String(target.ariaPressed !== "true")));
$("#usage-options").addEventListener("input", refreshUsage);
$("#request-options").addEventListener("input", refreshRequests);
refreshAll();
