// The tenants with their limits as bars, and one tenant with its keys.

import { aside, badge, card, facts, h, link, note, notice, numberColumn, table } from "./dom.js";
import { count, moment, money, percent } from "./format.js";
import { byName, listing } from "./listing.js";
import { linkTo } from "./view.js";

const FULLEST_SHOWN = 4;
const NEARLY_FULL = 0.8;
const UNRESTORED = "Not known yet: earlier usage is still to be read from the ledger.";

const shareOf = (limit) => (limit.size ? limit.used / limit.size : 1);
const fullestOf = (tenant) => (tenant.limits?.length ? Math.max(...tenant.limits.map(shareOf)) : null);
const byFullness = (a, b) => (fullestOf(b) ?? -1) - (fullestOf(a) ?? -1) || byName(a, b);
const tenantLink = (tenant) => link(linkTo({ tab: "tenants", tenant: tenant.id }), tenant.name);
const labelsOf = (tenant) => Object.entries(tenant.labels).map(([name, value]) => `${name}=${value}`);
const action = (text, name, { key, limit } = {}) => h("button", { "data-action": name, "data-key": key, "data-limit": limit }, text);

export function limitText({ kind, per, size, used, model, report_only: reportOnly }, currency) {
  const amount = (value) => (kind === "spend" ? money(value * 1e9, currency) : count(value));
  const unit = { spend: "", concurrent: " open requests" }[kind] ?? ` ${kind}`;
  const period = per === "day" ? " today" : per && ` this ${per}`;
  return `${amount(used)} of ${amount(size)}${unit}${period ?? ""}${model ? `, on ${model}` : ""}${reportOnly ? " (report only)" : ""}`;
}

function limitBar(limit, currency, ...extras) {
  const share = shareOf(limit);
  const text = limitText(limit, currency);
  const tone = share >= 1 ? "bad" : share >= NEARLY_FULL && "warn";
  return h("div", { class: "limit" }, h("progress", { value: share, class: tone, "aria-label": text }), h("span", {}, text), extras);
}

function limitBars({ limits }, currency) {
  if (!limits) return aside(UNRESTORED);
  return limits.length ? limits.map((limit) => limitBar(limit, currency)) : h("span", { class: "dim" }, "none");
}

export function fullestPanel({ tenants, currency }) {
  const limited = tenants.filter((tenant) => tenant.limits?.length !== 0).sort(byFullness);
  if (!limited.length) return notice("No tenant has a limit.");
  return [
    table([
      { title: "Tenant", cell: tenantLink, kind: "name" },
      { title: "Limits", cell: (tenant) => limitBars(tenant, currency), kind: "text long" },
    ], limited.slice(0, FULLEST_SHOWN)),
    limited.length > FULLEST_SHOWN && h("footer", {}, link(linkTo({ tab: "tenants" }), `All ${count(tenants.length)} tenants`)),
  ];
}

export function tenantsPanel({ tenants, currency }, view) {
  if (!tenants.length) return notice("No tenant is declared. Make one here, or list them in the config.");
  const name = (tenant) => [tenantLink(tenant), tenant.suspended && badge("suspended", "warn"), aside(labelsOf(tenant).join(", "))];
  return listing({
    name: "tenants",
    view,
    rows: tenants.toSorted(byFullness),
    wordsOf: (tenant) => [tenant.name, tenant.id, ...labelsOf(tenant)],
    columns: [
      { title: "Tenant", cell: name, sortBy: (tenant) => tenant.name, kind: "name" },
      { title: "Limits", cell: (tenant) => limitBars(tenant, currency), kind: "text long" },
      numberColumn("Fullest", fullestOf, percent),
      numberColumn("Keys", (tenant) => tenant.active_keys, count),
    ],
  });
}

export function tenantPanel(tenant, view) {
  const isEditable = !tenant.read_only && !tenant.archived;
  const allowed = tenant.denied_models.length ? `all but ${tenant.denied_models.join(", ")}` : "all";
  return [
    h("h2", {}, tenant.name, tenant.suspended && badge("suspended", "warn"), tenant.archived && badge("archived", "dim")),
    tenant.read_only && note("This tenant is set in the config file. Change it there."),
    facts({
      "Id": h("span", { class: "id" }, tenant.id),
      "Priority": String(tenant.priority),
      "Models": tenant.models ? tenant.models.join(", ") || "none" : allowed,
      "Providers": tenant.providers.join(", ") || "none",
      "Labels": labelsOf(tenant).join(", "),
      "See": [
        link(linkTo({ tab: "overview", by: "tenant", span: "month", search: tenant.id }), "Usage"), ", ",
        link(linkTo({ tab: "requests", tenant: tenant.id }), "requests"), ", ",
        link(linkTo({ tab: "batches", tenant: tenant.id }), "batches"),
      ],
    }),
    h("h3", {}, "Limits", isEditable && action("Add a limit", "limit")),
    card(h("div", { class: "limits" }, editableBars(tenant, null, isEditable))),
    h("h3", {}, "Keys", isEditable && action("Issue a key", "issue")),
    card(tenant.keys.length ? keysTable(tenant, isEditable, view) : notice("It has no key.")),
  ];
}

// The limits of one of the tenant's keys, or else its own.
function editableBars(tenant, key, isEditable) {
  const { limits } = key ?? tenant;
  if (!limits?.length) return limitBars({ limits }, tenant.currency);
  return limits.map((limit, index) => limitBar(limit, tenant.currency,
    !key && limit.resets_at != null && aside(`resets ${moment(limit.resets_at)}`),
    isEditable && action("Change", "limit", { key: key?.id, limit: index })));
}

function keysTable(tenant, isEditable, view) {
  const isActive = (key) => key.state === "active";
  const time = (title, field, ifNone) =>
    ({ title, cell: (key) => (key[field] ? moment(key[field]) : ifNone), sortBy: (key) => key[field] ?? 0 });
  const hint = (key) => key.id !== key.name && aside(`sk-…${key.last_characters} · ${key.id}`);
  const actions = (key) => [
    isActive(key) && action("Add a limit", "limit", { key: key.id }),
    key.state !== "revoked" && action("Revoke", "revoke", { key: key.id }),
  ];
  return listing({
    name: "keys",
    view,
    rows: tenant.keys.toSorted((a, b) => isActive(b) - isActive(a) || byName(a, b)),
    wordsOf: (key) => [key.name, key.id, key.last_characters],
    columns: [
      { title: "Key", cell: (key) => [key.name, hint(key)], sortBy: (key) => key.name, kind: "name" },
      { title: "State", cell: (key) => badge(key.state, isActive(key) ? "good" : "dim") },
      // A key of the config file may be older than the record of its use.
      time("Last used", "last_used_at", tenant.read_only ? "not on record" : "never"),
      time("Expires", "expires_at", "never"),
      { title: "Limits", cell: (key) => editableBars(tenant, key, isEditable && isActive(key)), kind: "text long" },
      isEditable && { title: "Actions", cell: actions, kind: "long" },
    ].filter(Boolean),
  });
}
