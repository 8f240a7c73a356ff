// The list of recent requests.

import { aside, badge, h, link, note, notice, numberColumn } from "./dom.js";
import { clock, count, seconds, words } from "./format.js";
import { listing } from "./listing.js";
import { linkTo } from "./view.js";

const FEW = 200;
const MOST = 1000;
const TONES = { ok: "good", open: "series-0", server_error: "bad" };

export const limitOf = (view) => (view.most ? MOST : FEW);
export const podName = (record, address) => record.pod_names?.[address] || address;
export const durationOf = ({ timings }) => timings.duration_seconds ?? timings.open_seconds;
export const missingReplicas = ({ unreachable_replicas: silent }) =>
  h("div", {}, silent.length > 0 && note(`Partial: this lacks the records of ${silent.join(", ")}, which did not answer.`, "warn"));

export function requestsPanel(page, view) {
  const { records } = page;
  const linkOf = (record) => linkTo({ ...view, request: record.id });
  const time = (record) => h("a", { href: linkOf(record), "aria-label": `Open ${record.id}` }, clock(record.timestamp));
  const model = (record) => [
    record.model || "–",
    record.fallback_reason ? aside(`fallback: ${words(record.fallback_reason)}`) : null,
  ];
  const columns = [
    { title: "Time", cell: time, sortBy: (record) => record.timings.received_at },
    { title: "Status", cell: (record) => [status(record), aside(errorOf(record))], sortBy: (record) => record.status_code, kind: "text" },
    { title: "Tenant", cell: (record) => record.tenant_name, sortBy: (record) => record.tenant_name, kind: "text" },
    { title: "Model", cell: model, sortBy: (record) => record.model, kind: "text long" },
    { title: "Path", cell: (record) => [...breakingAtSlashes(record.url), record.batch && " (batch)"], kind: "text long path" },
    { title: "Pod", cell: (record) => podName(record, record.endpoint) || record.pool || "–", kind: "text long id" },
    numberColumn("Input", (record) => record.usage?.input, count),
    numberColumn("Output", (record) => record.usage?.output, count),
    numberColumn("First token", (record) => record.timings.first_token_seconds, seconds),
    numberColumn("Duration", durationOf, seconds),
  ];
  const whyEmpty = view.search || view.tenant || (view.state ?? "all") !== "all"
    ? "No recorded request matches. The recorder keeps only the latest of each model, and the latest failures."
    : "No requests yet. Send one through the gateway and it shows here.";
  const rows = records.toReversed();
  return [
    missingReplicas(page),
    h("div", { class: "card" },
      rows.length ? listing({ name: "requests", view, rows, columns, attributesOf: () => ({ class: "opens" }) }) : notice(whyEmpty)),
    rows.length === limitOf(view) && note([
      `These are the newest ${count(rows.length)} that match. `,
      !view.most && link(linkTo({ ...view, most: "yes" }), `Show up to ${count(MOST)}`),
    ]),
  ];
}

export function status({ outcome, status_code: code, endpoint, wait_reason: waitReason }) {
  if (outcome === "open") return badge(waitReason && !endpoint ? "queued" : "open", TONES.open);
  const hadBegun = outcome !== "ok" && code < 400;
  const sequel = outcome === "aborted" ? ", then cut short" : ", then failed";
  return badge(`${code}${hadBegun ? sequel : ""}${outcome === "rejected" ? " refused" : ""}`, TONES[outcome] ?? "warn");
}

function breakingAtSlashes(path) {
  return path.split(/(?=\/)/).flatMap((part) => [part, h("wbr", {})]);
}

function errorOf({ error_type: type, error_code: code, status_code: statusCode }) {
  return [...new Set([type, code])].filter((each) => each && each !== String(statusCode)).join(": ");
}
