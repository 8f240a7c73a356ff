// Batches of every tenant, a page at a time, newest first.

import { aside, badge, h, link, notice, table } from "./dom.js";
import { count, moment, plural, words } from "./format.js";
import { linkTo } from "./view.js";

const TONES = { completed: "good", failed: "bad", expired: "warn", cancelled: "dim", cancelling: "warn" };
const NONE = { unfinished: "No batch is waiting or running. Tenants create them with POST /v1/batches.", ended: "No batch has ended." };

// `state` is unfinished or ended.
export function batchesPanel(state, { data, has_more: hasMore, last_id: lastId }, view) {
  const cursor = `${state}_page`;
  const columns = [
    { title: "Batch", cell: (batch) => [h("span", { class: "id" }, batch.id), aside(moment(batch.created_at))], kind: "name" },
    { title: "Tenant", cell: (batch) => batch.tenant_name, kind: "text" },
    { title: "State", cell: batchState, kind: "text long" },
    { title: "Progress", cell: progress, kind: "text long" },
  ];
  return [
    data.length ? table(columns, data) : notice(NONE[state]),
    (hasMore || view[cursor] != null) && h("footer", {},
      view[cursor] != null && link(linkTo({ ...view, [cursor]: "" }), "Newest"),
      hasMore && link(linkTo({ ...view, [cursor]: lastId }), "Older")),
  ];
}

function batchState({ status, deferred, errors, tenant, request_counts: { completed, failed } }) {
  const failures = link(linkTo({ tab: "requests", tenant, state: "failed" }), "Recent failures");
  if (deferred && status === "validating") return [badge("deferred", "dim"), aside("It waits for its tenant to start it.")];
  if (status === "completed" && failed > 0) {
    return [completed ? badge("completed with failures", "warn") : badge("every line failed", "bad"), aside(failures)];
  }
  const [first, ...others] = errors?.data ?? [];
  const reason = first && `${first.line ? `Line ${count(first.line)}: ` : ""}${first.message}`;
  return [
    badge(words(status), TONES[status] ?? "series-0"),
    first && aside([reason, others.length > 0 && ` And ${plural(others.length, "more error")}.`]),
  ];
}

function progress({ id, request_counts: { total, completed, failed, cancelled } }) {
  if (!total) return "–";
  return [
    h("progress", { value: completed + failed, max: total, class: failed > completed && "bad", "aria-label": `Progress of ${id}` }),
    `${count(completed + failed)} of ${plural(total, "line")}`,
    failed > 0 && `, ${count(failed)} failed`,
    cancelled > 0 && `, ${count(cancelled)} not run`,
  ];
}
