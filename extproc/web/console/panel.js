// A part of the page that shows one URL's answer and keeps it fresh.
// An answer is never shown for another question, and one that could not be renewed says how old it is.

import { call } from "./api.js";
import { h, notice, show } from "./dom.js";
import { clock } from "./format.js";
import { currentView } from "./view.js";

const REFRESH_MS = 1500;
const TIMEOUT_MS = 60000;
// A slow answer is asked for less often, so that a console left open takes little from the sidecar.
const REST_FACTOR = 20;
const MAX_REST_MS = 60000;

export class Panel {
  answer = null;
  #target;
  #settings;
  #url = null;
  #answeredAt = 0;
  #error = null;
  #timer = 0;
  #asking = new AbortController();

  // `url(view)` is falsy while the panel is out of sight. `draw(answer, view)` gives its content.
  // One that `isCheap` for the sidecar keeps its pace however slowly it is answered.
  constructor(selector, settings) {
    this.#target = document.querySelector(selector);
    this.#settings = { everyMs: () => REFRESH_MS, timeoutMs: TIMEOUT_MS, isHeld: () => false, ...settings };
  }

  followView() {
    const url = this.#settings.url(currentView());
    if (url !== this.#url) {
      this.#url = url;
      this.reload();
    }
    this.#draw();
  }

  reload() {
    this.answer = null;
    this.#error = null;
    this.refresh();
  }

  async refresh() {
    clearTimeout(this.#timer);
    this.#asking.abort();
    if (!this.#url) return;
    this.#asking = new AbortController();
    const overtaken = this.#asking.signal;
    const signal = AbortSignal.any([overtaken, AbortSignal.timeout(this.#settings.timeoutMs)]);
    const askedAt = Date.now();
    const { answer, error } = await call("GET", this.#url, { signal }).then((answer) => ({ answer }), (error) => ({ error }));
    if (overtaken.aborted) return;
    // A hold that began meanwhile counts too, or a row could change under a click.
    if (this.answer && this.#settings.isHeld(this.answer)) {
      this.#refreshAfter(REFRESH_MS);
      return;
    }
    this.#error = error;
    if (answer) {
      this.answer = answer;
      this.#answeredAt = askedAt / 1000;
    }
    const restMs = this.#settings.isCheap ? 0 : Math.min(MAX_REST_MS, REST_FACTOR * (Date.now() - askedAt));
    this.#refreshAfter(error ? REFRESH_MS : Math.max(restMs, this.#settings.everyMs(currentView())));
    this.#draw();
  }

  #refreshAfter(milliseconds) {
    this.#timer = setTimeout(() => {
      const isPaused = document.hidden || document.querySelector("#sign-in:not([hidden]), #pause[aria-pressed=true]");
      if (isPaused || this.#settings.isHeld(this.answer)) this.#refreshAfter(REFRESH_MS);
      else this.refresh();
    }, milliseconds);
  }

  #draw() {
    const error = this.#error;
    const stamp = this.#target.closest("section")?.querySelector(".as-of");
    if (stamp) stamp.textContent = this.answer ? `as of ${clock(this.#answeredAt)}` : "";
    if (!this.#url) {
      show(this.#target);
    } else if (!this.answer) {
      show(this.#target, error ? notice(error.message, error.status === 404 ? "" : "bad") : notice("Loading…"));
    } else {
      const warning = error && `${error.message} This is as it was at ${clock(this.#answeredAt)}.`;
      show(this.#target,
        h("p", { class: "stale", role: "alert" }, warning),
        this.#settings.draw(this.answer, currentView()));
    }
  }
}
