// A record's bodies as turns, for every API. A body may be any JSON, or cut short and so not JSON at all.

import { h } from "./dom.js";
import { count } from "./format.js";

const MAX_TURNS = 200;
const MAX_DEPTH = 8;

export function conversation(record) {
  const { request, response, error } = record;
  const reply = error ?? response;
  if (request == null && reply == null) {
    const why = record.request_bytes ? "Bodies are not recorded. --record-bodies turns that on." : "No body was recorded.";
    return h("p", { class: "dim" }, why);
  }
  const asked = turnsOf(request, "request", promptTurns);
  const answered = error == null ? turnsOf(response, "response", replyTurns) : [["error", error]];
  return [
    asked.length > MAX_TURNS && h("p", { class: "dim" }, `The last ${MAX_TURNS} of ${asked.length} turns.`),
    asked.slice(-MAX_TURNS).map((each) => turn(each, "")),
    answered.slice(0, MAX_TURNS).map((each) => turn(each, "reply")),
    rawBody("Request", request, record.request_truncated, record.request_bytes),
    rawBody("Reply", reply, record.response_truncated, record.response_bytes),
  ];
}

const turn = ([role, text], kind) => h("div", { class: `card turn ${kind}` }, h("b", {}, role), h("pre", {}, text));
const listOf = (value) => (value == null ? [] : [value].flat());

function rawBody(title, body, truncated, bytes) {
  const heading = `${title} body${truncated ? `, cut from ${count(bytes)} bytes` : ""}`;
  return body != null && h("details", {}, h("summary", {}, heading), h("pre", { class: "card" }, body));
}

function turnsOf(body, name, read) {
  if (body == null) return [];
  try {
    const turns = read(JSON.parse(body)).map(([role, value]) => [String(role), textOf(value, 0)]);
    if (turns.some(([, text]) => text)) return turns.filter(([, text]) => text);
  } catch {
    // Shown as it is, below.
  }
  return [[name, body]];
}

function promptTurns(body) {
  return [
    ["system", body.system ?? body.instructions],
    ["query", body.query],
    ...listOf(body.messages ?? body.input ?? body.prompt ?? body.documents).flatMap((item) => messageTurns(item, "user")),
  ];
}

function replyTurns(body) {
  const messages = body.choices?.map((choice) => choice.message ?? choice.text) ?? body.output ?? (body.content && [body]);
  return [...listOf(messages).flatMap((message) => messageTurns(message, "assistant")), ["error", body.error]];
}

function messageTurns(message, role) {
  if (typeof message !== "object") return [[role, message]];
  return [
    ["reasoning", message.reasoning ?? message.reasoning_content],
    [message.role ?? message.type ?? role, message.role ? message.content : message],
    ...listOf(message.tool_calls).map((call) => ["tool call", call.function ?? call]),
  ];
}

function textOf(value, depth) {
  if (value == null || typeof value !== "object") return String(value ?? "");
  if (depth > MAX_DEPTH) return "…";
  if (Array.isArray(value)) return value.map((part) => textOf(part, depth + 1)).join("\n");
  if (value.name) return `${value.name}(${value.arguments ?? JSON.stringify(value.input ?? {})})`;
  const inner = value.text ?? value.thinking ?? value.content ?? value.output;
  return inner == null ? JSON.stringify(value) : textOf(inner, depth + 1);
}
