// Says what each panel asks for and when, and connects the page's controls.

import { changeLimit, issueKey, makeTenant, revokeKey } from "./actions.js";
import { urlOf, useToken } from "./api.js";
import { batchesPanel } from "./batches.js";
import { fleetPanel, poolsTable, summary } from "./fleet.js";
import { Panel } from "./panel.js";
import { requestPanel } from "./request.js";
import { limitOf, requestsPanel } from "./requests.js";
import { fullestPanel, tenantPanel, tenantsPanel } from "./tenants.js";
import { usagePanel } from "./usage.js";
import { changeFilter, currentView, linkTo } from "./view.js";

const LIVE_MS = 2000;
const TENANTS_MS = 4000;
const LEDGER_MS = 20000;
const SUMMARY_TIMEOUT_MS = 5000;
const BATCH_ROWS = 10;

const $ = (selector) => document.querySelector(selector);
const all = (selector) => document.querySelectorAll(selector);
const onTab = (tab, url) => (view) => view.tab === tab && url(view);

const top = new Panel("#summary", { url: () => "console/summary", draw: summary, timeoutMs: SUMMARY_TIMEOUT_MS, isCheap: true });
const tenant = new Panel("#tenant", {
  url: onTab("tenants", (view) => view.tenant && `console/tenants/${encodeURIComponent(view.tenant)}`),
  draw: tenantPanel,
  everyMs: () => TENANTS_MS,
});
const requests = new Panel("#requests", {
  url: onTab("requests", (view) => urlOf("requests", {
    text: view.search?.trim(), tenant: view.tenant?.trim(), state: view.state ?? "all", limit: limitOf(view), bodies: "false",
  })),
  draw: requestsPanel,
  isHeld: () => $("#request").open || $("#requests tbody:hover, #requests tbody :focus-visible"),
  isCheap: true,
});
const panels = [
  top,
  tenant,
  requests,
  new Panel("#usage", {
    url: onTab("overview", ({ by, span }) => urlOf("console/usage", { by, span })),
    draw: usagePanel,
    everyMs: ({ span = "live" }) => (span === "live" ? LIVE_MS : LEDGER_MS),
  }),
  new Panel("#fullest", { url: onTab("overview", () => "console/tenants"), draw: fullestPanel, everyMs: () => TENANTS_MS }),
  new Panel("#pools", { url: onTab("overview", () => "console/summary"), draw: poolsTable, isCheap: true }),
  new Panel("#tenants", { url: onTab("tenants", (view) => !view.tenant && "console/tenants"), draw: tenantsPanel, everyMs: () => TENANTS_MS }),
  new Panel("#fleet", { url: onTab("fleet", () => "console/fleet"), draw: fleetPanel, isCheap: true }),
  ...["unfinished", "ended"].map((state) => new Panel(`#${state}`, {
    url: onTab("batches", (view) => urlOf("batches", { state, tenant: view.tenant?.trim(), after: view[`${state}_page`], limit: BATCH_ROWS })),
    draw: (page, view) => batchesPanel(state, page, view),
    isCheap: true,
  })),
  new Panel("#detail", {
    url: onTab("requests", (view) => view.request && urlOf("requests", { id: view.request })),
    draw: (page, { request: id }) => requestPanel(page, id, requests.answer?.records.find((record) => record.id === id)),
    isHeld: (page) => page && !page.records.some((record) => record.outcome === "open"),
    isCheap: true,
  }),
];

function showView() {
  const view = currentView();
  const screen = view.tab === "tenants" && view.tenant ? "tenant" : view.tab;
  for (const part of all("[data-screen]")) part.hidden = part.dataset.screen !== screen;
  for (const tab of all("nav a")) tab.ariaCurrent = tab.hash === linkTo({ tab: view.tab }) ? "page" : null;
  for (const input of all("main input")) {
    const value = view[input.name];
    if (input.type === "radio") input.checked = value == null ? input.defaultChecked : input.value === value;
    else if (input.value !== (value ?? "")) input.value = value ?? "";
  }
  $("#detail-title").textContent = view.request ?? "";
  if (view.tab === "requests" && view.request && $("#sign-in").hidden) $("#request").showModal();
  else $("#request").close();
  for (const panel of panels) panel.followView();
}

function askForToken(isAsking) {
  $("#sign-in").hidden = !isAsking;
  for (const part of all("main, nav, #summary, #pause")) part.hidden = isAsking;
  for (const dialog of all("dialog")) dialog.close();
}

addEventListener("hashchange", showView);
addEventListener("tenantchange", () => tenant.refresh());
addEventListener("unauthorised", ({ detail }) => {
  if (detail.hadToken) $("#token-trouble").textContent = "That token was not accepted.";
  askForToken(true);
  $("#token").focus();
});
for (const form of all("form:not([method])")) form.addEventListener("submit", (event) => event.preventDefault());
$("#sign-in").addEventListener("submit", () => {
  useToken($("#token").value.trim());
  $("#sign-in").reset();
  askForToken(false);
  for (const panel of panels) panel.reload();
  showView();
});
$("#pause").addEventListener("click", ({ target }) => {
  const isPaused = target.ariaPressed !== "true";
  target.ariaPressed = String(isPaused);
  $("#paused").hidden = !isPaused;
});
$("main").addEventListener("input", ({ target }) => {
  changeFilter(target.name, target.value);
  showView(); // now, and not with the event: no figure may stand under the new label even for a frame
});
$("#requests").addEventListener("click", ({ target }) => target.closest("a") || target.closest(".opens")?.querySelector("a").click());
$("#request").addEventListener("close", () => {
  if (!$("#request").open && $("#sign-in").hidden) location.replace(linkTo({ ...currentView(), request: "" }));
});
$("#make-tenant").addEventListener("click", () => makeTenant(top.answer?.currency ?? "the currency"));
$("#tenant").addEventListener("click", ({ target: { dataset } }) => {
  const shown = tenant.answer;
  const key = shown?.keys.find(({ id }) => id === dataset.key);
  if (dataset.action === "issue") issueKey(shown);
  if (dataset.action === "revoke") revokeKey(shown, key);
  if (dataset.action === "limit") changeLimit(shown, key, (key ?? shown).limits?.[dataset.limit]);
});
showView();
