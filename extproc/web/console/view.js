// What is on show lives in the address, as in #/fleet?search=llama, so that links, reloads and Back keep it.

import { urlOf } from "./api.js";

const TABS = ["overview", "tenants", "fleet", "requests", "batches"];

export function currentView() {
  const [, tab, query] = location.hash.match(/^#?\/?([^?]*)(.*)$/s);
  return { ...Object.fromEntries(new URLSearchParams(query)), tab: TABS.includes(tab) ? tab : TABS[0] };
}

export const linkTo = ({ tab, ...settings }) => urlOf(`#/${tab}`, settings);

// For what is typed or ticked: it adds no step to the history, and returns each list to its first page.
export function changeFilter(name, value) {
  const kept = Object.entries(currentView()).filter(([setting]) => !setting.endsWith("_page"));
  location.replace(linkTo({ ...Object.fromEntries(kept), [name]: value }));
}
