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
  const answered = error == null ? turnsOf(response, "response", replyTurns) : [["error", readable(error)]];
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

// Spells out JSON's \uXXXX. Parsing would do that too, but rounds long numbers and fails on what was cut.
function readable(text) {
  return text.replace(/\\(?:\\|u([0-9a-f]{4}))/gi, (escape, hex) => {
    const code = parseInt(hex, 16);
    return code > 0x9f ? String.fromCharCode(code) : escape;
  });
}

// Gives [label, text] for each turn.
function turnsOf(body, name, read) {
  if (body == null) return [];
  try {
    const turns = labelled(read(JSON.parse(body))).filter(([, text]) => text);
    if (turns.length) return turns;
  } catch {
    // Shown as it is, below.
  }
  return [[name, readable(body)]];
}

// A part is {role, value}, {call, name, value} or {resultOf, value}. A result is labelled with its call's name.
function labelled(parts) {
  const tools = new Map();
  return parts.map((part) => {
    const text = textOf(part.value, 0);
    const idText = (id) => (id == null ? "" : ` (${textOf(id, 0)})`);
    if ("call" in part) {
      tools.set(part.call, textOf(part.name, 0));
      return [`tool call: ${tools.get(part.call)}${idText(part.call)}`, readable(text) || "{}"];
    }
    if ("resultOf" in part) {
      const label = `${part.isError ? "error" : "result"} of ${tools.get(part.resultOf) ?? "a tool"}${idText(part.resultOf)}`;
      return [label, readable(text) || "(empty)"];
    }
    return [textOf(part.role, 0), text];
  });
}

function promptTurns(body) {
  return [
    { role: "system", value: body.system ?? body.instructions },
    { role: "query", value: body.query },
    ...listOf(body.messages ?? body.input ?? body.prompt ?? body.documents).flatMap((item) => partsOf(item, "user", 0)),
  ];
}

function replyTurns(body) {
  const messages = body.choices?.map((choice) => choice.message ?? choice.text) ?? body.output ?? (body.content && [body]);
  return [...listOf(messages).flatMap((message) => partsOf(message, "assistant", 0)), { role: "error", value: body.error }];
}

// An item is a message, a block of a message's content, or one of the Responses API's items.
function partsOf(item, role, depth) {
  if (item == null || typeof item !== "object" || depth > MAX_DEPTH) return [{ role, value: item }];
  switch (item.type) {
    case "thinking":
      return [{ role: "thinking", value: item.thinking }];
    case "redacted_thinking":
      return [{ role: "thinking", value: "(redacted)" }];
    case "reasoning":
      return [{ role: "thinking", value: [...listOf(item.summary), ...listOf(item.content)] }];
    case "tool_use":
    case "server_tool_use":
      return [toolCall(item.id, item.name, item.input)];
    case "function_call":
    case "custom_tool_call":
      return [toolCall(item.call_id, item.name, item.arguments ?? item.input)];
    case "tool_result":
      return [{ resultOf: item.tool_use_id, value: item.content, isError: item.is_error === true }];
    case "function_call_output":
    case "custom_tool_call_output":
      return [{ resultOf: item.call_id, value: item.output }];
  }
  if (item.role === "tool") return [{ resultOf: item.tool_call_id, value: item.content }];
  if (item.role == null) return [{ role, value: item }];
  return [
    { role: "thinking", value: item.reasoning ?? item.reasoning_content },
    ...listOf(item.content).flatMap((block) => partsOf(block, item.role, depth + 1)),
    { role: "refusal", value: item.refusal },
    ...listOf(item.tool_calls).map(({ id, function: tool, custom }) =>
      toolCall(id, (tool ?? custom)?.name, tool?.arguments ?? custom?.input)),
  ];
}

const toolCall = (call, name, input) => ({ call, name, value: typeof input === "string" ? input : JSON.stringify(input) });

function textOf(value, depth) {
  if (value == null || typeof value !== "object") return String(value ?? "");
  if (depth > MAX_DEPTH) return "…";
  if (Array.isArray(value)) return value.map((part) => textOf(part, depth + 1)).join("\n");
  return value.type != null && typeof value.text === "string" ? value.text : JSON.stringify(value);
}
