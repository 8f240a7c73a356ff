// The changes that the console can make. Each is a form in a dialog, and then a call to the admin API.

import { call } from "./api.js";
import { h, note } from "./dom.js";
import { limitText } from "./tenants.js";
import { linkTo } from "./view.js";

const PROJECTS = "v1/organization/projects";
const DAY_SECONDS = 86400;
const TIMEOUT_MS = 30000;
const KINDS = ["spend", "tokens", "requests", "concurrent"];
const PERIODS = ["month", "day", "hour", "minute"];

const dialog = document.querySelector("#action");
const projectUrl = (tenant) => `${PROJECTS}/${encodeURIComponent(tenant.id)}`;
const keyUrl = (tenant, key) => `${projectUrl(tenant)}/api_keys/${encodeURIComponent(key.id)}`;
const send = (method, url, body) => call(method, url, { body, signal: AbortSignal.timeout(TIMEOUT_MS) });

const field = (label, name, attributes) => h("label", {}, label, h("input", { name, autocomplete: "off", ...attributes }));
const choice = (label, name, options, chosen) =>
  h("label", {}, label, h("select", { name }, options.map((each) => h("option", { selected: each === chosen }, each))));
const budgetField = (currency) => field(`Monthly budget in ${currency.toUpperCase()} (optional)`, "budget", { type: "number", min: 0, step: "any" });
const budgetLimits = (budget) => (budget ? [{ spend: budget, per: "month" }] : []);

export function makeTenant(currency) {
  const fields = [field("Name", "name", { required: true }), budgetField(currency)];
  openForm("Make a tenant", fields, [h("button", { class: "primary" }, "Make it")], async ({ name, budget }) => {
    const { id } = await send("POST", PROJECTS, { name: name.trim(), limits: budgetLimits(budget) });
    location.assign(linkTo({ tab: "tenants", tenant: id }));
  });
}

export function issueKey(tenant) {
  const fields = [
    field("What will use it", "name", { required: true }),
    field("Days until it expires (optional)", "days", { type: "number", min: 1 }),
    budgetField(tenant.currency),
  ];
  openForm(`Issue a key for ${tenant.name}`, fields, [h("button", { class: "primary" }, "Issue it")], async ({ name, days, budget }) => {
    const terms = { name: name.trim(), expires_in_seconds: days ? days * DAY_SECONDS : null, limits: budgetLimits(budget) };
    const { api_key: key } = await send("POST", `${projectUrl(tenant)}/service_accounts`, terms);
    return () => showSecret(key);
  });
}

function showSecret({ name, value }) {
  open(`The key ${name}`, h("form", { method: "dialog" },
    note("Copy it now. Only its hash is stored, so it cannot be shown again.", "warn"),
    field("Key", "secret", { value, readonly: true, class: "id" }),
    h("footer", {}, h("button", { class: "primary" }, "Done"))));
  dialog.querySelector("input").select();
}

export function revokeKey(tenant, key) {
  const warning = `Requests with sk-…${key.last_characters} will be refused, and its unfinished batches cancelled. This cannot be undone.`;
  openForm(`Revoke the key ${key.name} of ${tenant.name}?`, note(warning, ""), [h("button", { class: "danger" }, "Revoke it")], async () => {
    await send("DELETE", keyUrl(tenant, key));
  });
}

// Of a key if one is given, or else of the tenant. Without `old`, it adds a limit.
export function changeLimit(tenant, key, old) {
  const fields = [
    old && note(`Now: ${limitText(old, tenant.currency)}. A change is in force at once.`),
    choice("Kind", "kind", KINDS, old?.kind),
    field("Size", "size", { type: "number", min: 0, step: "any", required: true, value: old?.size }),
    choice("Per", "per", PERIODS, old?.per),
    field("Only for this model (optional)", "model", { value: old?.model }),
    field("Only report, and refuse nothing", "reportOnly", { type: "checkbox", checked: old?.report_only }),
  ];
  const buttons = [
    h("button", { class: "primary" }, "Save"),
    old && h("button", { name: "remove", value: "yes", formnovalidate: true }, "Remove the limit"),
  ];
  const title = `${old ? "Change a limit of" : "Add a limit to"} ${key ? `the key ${key.name}` : tenant.name}`;
  openForm(title, fields, buttons, async (values) => {
    // The API takes the whole list, so it is read afresh: the others may have changed since the page was drawn.
    const url = key ? keyUrl(tenant, key) : projectUrl(tenant);
    const { limits = [] } = await send("GET", url);
    const at = old ? limits.findIndex((limit) => isSameLimit(limit, old)) : limits.length;
    if (at < 0) throw new Error("Someone has changed this limit meanwhile. Cancel, and look again.");
    await send("POST", url, { limits: limits.toSpliced(at, 1, ...(values.remove ? [] : [limitOf(values)])) });
  });
}

function limitOf({ kind, size, per, model, reportOnly }) {
  return {
    [kind]: kind === "spend" ? size : Number(size),
    per: kind === "concurrent" ? null : per,
    model: model.trim() || null,
    reportOnly: Boolean(reportOnly),
  };
}

// Compares a limit as the admin API spells it with one as the console shows it.
function isSameLimit({ per = null, model = null, reportOnly = false, ...size }, shown) {
  const hasSize = Math.abs(size[shown.kind] - shown.size) < 1e-9;
  return hasSize && per === shown.per && model === shown.model && reportOnly === shown.report_only;
}

// `submit(values)` may give a function that fills the dialog anew. What it throws is shown in the form.
function openForm(title, fields, buttons, submit) {
  const trouble = h("p", { class: "bad", role: "alert" });
  const cancel = h("button", { type: "button" }, "Cancel");
  const form = h("form", {}, fields, trouble, h("footer", {}, cancel, buttons));
  cancel.addEventListener("click", () => dialog.close());
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    form.inert = true;
    try {
      const next = await submit(Object.fromEntries(new FormData(form, event.submitter)));
      if (next) next();
      else dialog.close();
    } catch (error) {
      trouble.textContent = error.message;
    }
    form.inert = false;
    event.submitter.focus(); // the form lost the focus while it was inert
    dispatchEvent(new Event("tenantchange"));
  });
  open(title, form);
}

function open(title, form) {
  dialog.replaceChildren(h("h2", { id: "action-title" }, title), form);
  if (!dialog.open) dialog.showModal();
}

// A key's secret leaves the page with its dialog.
dialog.addEventListener("close", () => dialog.open || dialog.replaceChildren());
