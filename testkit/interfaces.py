"""Lists the interfaces that an `extproc` command shows to the outside, one line of text for each.

Everything is seen as a user or another replica sees it, so the lists of two commits can be compared whatever
their internal names. `python -m testkit.interfaces COMMIT` prints a commit's list.
"""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack, closing
from tempfile import TemporaryDirectory

import msgspec
import valkey
from prometheus_client.parser import text_string_to_metric_families

from testkit.pods import Pod
from testkit.product import Sidecar, Up, chat, pool
from testkit.programs import ROOT
from testkit.releases import command_at, tree_at
from testkit.services import Valkey
from testkit.stores import jsonl, request_line
from testkit.tenants import key_of, signed, tenant
from testkit.waiting import wait_for

RELEASE_1_DATA = ROOT / "tests/data/release-1"
CHAT = "/v1/chat/completions"
LONG_PROMPT = "Long enough to be hashed. " * 50
HELP_COLUMNS = "400"  # wide enough that no line of a help page wraps
ROUTING_CHANNEL = "extproc:0:routing.1"
FORWARDED_ROUTES = [
    "POST /chat/completions",
    "POST /completions",
    "POST /responses",
    "POST /embeddings",
    "POST /rerank",
    "POST /reranking",
    "POST /v2/rerank",
    "POST /messages",
    "POST /messages/count_tokens",
]
ADMIN_ROUTES = [
    "GET /",
    "GET /healthz",
    "GET /readyz",
    "GET /metrics",
    "GET /usage",
    "GET /v1/organization/usage/completions?start_time=0",
    "GET /v1/organization/usage/embeddings?start_time=0",
    "GET /v1/organization/costs?start_time=0",
    "GET /batches",
    "GET /console/fleet",
    "GET /console/usage?span=live&by=tenant",
    "GET /requests?model=m",
    "DELETE /requests?model=m",
]


def of_release_1(*kinds):
    """The lines of release 1's list that start with one of these words."""
    lines = (RELEASE_1_DATA / "interfaces.txt").read_text().splitlines()
    return {line for line in lines if line.split()[0] in kinds}


def assert_none_gone(released, shown):
    assert released
    gone = sorted(released.difference(shown))
    assert not gone, "\n".join(["release 1 had:", *gone])


def command_line(output_of, words=()):
    """Each command, flag and flag's variable, from the help pages. `output_of(*arguments)` runs `extproc`."""
    page = re.sub(r"\x1b\[[\d;]*m", "", output_of(*words, "--help"))
    options, _, subcommands = page.partition("─ Commands ─")
    name = " ".join(("extproc", *words))
    yield f"command {name}"
    for flags, rest in re.findall(r"^│[ *]+((?:-[\w-]+ +)+)(.*)", options, re.MULTILINE):
        for flag in flags.split():
            yield f"flag {name} {flag}"
        for variable in re.findall(r"env var: (\w+)", rest):
            yield f"variable {variable} for {name} {flags.split()[0]}"
    for subcommand in re.findall(r"^│ (\w[\w-]*)", subcommands, re.MULTILINE):
        yield from command_line(output_of, (*words, subcommand))


def helm_values(tree):
    """Each value that the chart's schema allows, and each choice that it has."""
    schema = json.loads((tree / "deploy/helm/llm-extproc/values.schema.json").read_text())

    def walk(node, path):
        if not isinstance(node, dict):
            return
        if "$ref" in node:
            yield from walk(schema["definitions"][node["$ref"].rpartition("/")[2]], path)
        for option in (*node.get("anyOf", ()), *node.get("oneOf", ()), *node.get("allOf", ())):
            yield from walk(option, path)
        yield from walk(node.get("items"), f"{path}[]")
        for choice in node.get("enum", ()):
            yield f"value {path} = {choice}"
        for name, inner in node.get("properties", {}).items():
            inner_path = f"{path}.{name}".lstrip(".")
            yield f"value {inner_path}"
            yield from walk(inner, inner_path)

    return walk(schema, "")


def while_serving(command):
    """Routes, headers, refusals, metrics, log fields and the use of Valkey, from two busy replicas."""
    with ExitStack() as stack:
        server = stack.enter_context(closing(Valkey()))
        client = stack.enter_context(valkey.from_url(server.url))
        subscription = stack.enter_context(client.pubsub(ignore_subscribe_messages=True))
        subscription.psubscribe("*")
        pod = stack.enter_context(closing(Pod()))
        config = _config(pod, server)
        data_dir = stack.enter_context(TemporaryDirectory())
        gateway = stack.enter_context(closing(Up(config, "--data-dir", data_dir, command=command)))
        gateway.http.headers.update(signed("acme"))

        yield from _headers(gateway, pod)
        yield from _inference_routes(gateway, pod)
        yield from _refusals(gateway)
        for prefix in ("/v1", ""):
            yield from _batch_routes(gateway, prefix)
        # A replica that joins is sent a snapshot, and is asked for its part of the admin routes' answers.
        stack.enter_context(closing(Sidecar(config | {"ledger": {"enabled": False}}, command=command)))
        wait_for(lambda: gateway.metric("extproc_replicas") == 2)
        for route in ADMIN_ROUTES:
            yield f"route admin {route}: {gateway.admin.request(*route.split()).status_code}"

        yield from _metrics(gateway)
        yield from _log_fields(gateway)
        yield from _valkey_keys(client)
        yield from _replica_messages(client, subscription, pod)


def _config(pod, server):
    limits = [{kind: 10**6, "per": "month"} for kind in ("requests", "tokens", "spend")]
    return {
        "pools": [pool(pod)],
        "models": [{"name": "alias", "targets": [{"model": "m"}]}],
        "prices": [{"model": "m", "input": 1, "output": 1}],
        "tenants": [
            tenant("acme", *limits, {"concurrent": 10}),
            tenant("streamer"),
            tenant("batcher"),
            tenant("spent", {"requests": 1, "per": "month"}),
            tenant("confined", models=["m"]),
            tenant("paused", suspended=True),
        ],
        "requests": {"maxBodyBytes": 10_000},
        "debugHeaders": True,
        "log": {"text": True},
        "valkey": server.url,
    }


def _our_headers(headers):
    prefixes = ("x-extproc-", "x-gateway-", "x-ratelimit-")
    names = ("x-request-id", "x-should-retry", "x-went-into-resp-headers", "retry-after", "www-authenticate")
    return [name for name in headers if name.startswith(prefixes) or name in names]


def _headers(gateway, pod):
    streamed = gateway.http.post(CHAT, json=chat(LONG_PROMPT, stream=True), headers=signed("streamer"))
    yield from (f"header of a stream: {name}" for name in _our_headers(streamed.headers))
    reply = gateway.http.post(CHAT, json=chat(model="alias"))
    yield from (f"header of a reply: {name}" for name in _our_headers(reply.headers))
    yield from (f"header for the pod: {name}" for name in _our_headers(pod.received[-1].headers))
    reply = gateway.http.post(CHAT, json=chat(), headers={"authorization": "", "x-api-key": key_of("acme")})
    yield f"header x-api-key signs in: {reply.status_code}"


def _inference_routes(gateway, pod):
    body = chat(prompt="Hello", input="Hello", query="Hello", documents=["Hello"], max_tokens=2)
    for prefix in ("/v1", ""):
        response_id = gateway.http.post("/v1/responses", json={"model": "m", "input": "Hello"}).json()["id"]
        stored = ["GET /responses/ID", "GET /responses/ID/input_items", "POST /responses/ID/cancel"]
        for route in (*FORWARDED_ROUTES, *stored, "DELETE /responses/ID"):
            method, path = route.split()
            pod.received.clear()
            content = body if route in FORWARDED_ROUTES else None
            reply = gateway.http.request(method, prefix + path.replace("ID", response_id), json=content)
            if pod.received:
                operation = gateway.settled(reply)["operation"]
                yield f"route gateway {method} {prefix}{path}: forwarded as {operation}"
        for path in (f"{prefix}/models", f"{prefix}/models/m"):
            yield f"route gateway GET {path}: {gateway.http.get(path).status_code}"


def _refusals(gateway):
    post = gateway.http.post
    post(CHAT, json=chat(), headers=signed("spent"))
    replies = [
        post(CHAT, json=chat(), headers={"authorization": ""}),
        post(CHAT, json=chat(), headers=signed("nobody")),
        post(CHAT, json=chat(), headers=signed("paused")),
        post(CHAT, json=chat(), headers=signed("spent")),
        post(CHAT, json=chat(max_tokens=10**7)),
        post(CHAT, json=chat(model="absent")),
        post(CHAT, json=chat("a" * 10_000)),
        post(CHAT, json={"messages": []}, headers=signed("confined")),
        post(CHAT, content=b'{"model": "m", "model": "m"}', headers=signed("confined")),
        post(CHAT, content=b"{"),
        post("/absent", json={}),
        post("/v1/responses", json={"model": "m", "input": "Hello", "background": True}),
        post("/v1/responses", json={"model": "m", "input": "Hello", "request_id": "mine"}),
        gateway.http.get("/v1/responses/absent"),
        gateway.http.get("/v1/files/absent"),
        gateway.http.get("/v1/batches/absent"),
        gateway.admin.get("/v1/organization/costs?start_time=never"),
        gateway.admin.get("/requests?model=absent"),
    ]
    for reply in replies:
        if reply.is_error:
            refusal = f"{reply.status_code} {reply.json()['error']['code']}"
            yield f"refusal {refusal}"
            yield from (f"header of {refusal}: {name}" for name in _our_headers(reply.headers))


def _batch_routes(gateway, prefix):
    seen = []

    def call(method, path, name="", **options):
        reply = gateway.http.request(
            method, prefix + path.replace("ID", name), headers=signed("batcher"), **options
        )
        seen.append(f"route gateway {method} {prefix}{path}: {reply.status_code}")
        return reply

    upload = {"file": ("input.jsonl", jsonl([request_line("a")]))}
    file_id = call("POST", "/files", files=upload, data={"purpose": "batch"}).json()["id"]
    order = {"input_file_id": file_id, "endpoint": CHAT, "completion_window": "24h"}
    batch_id = call("POST", "/batches", json=order).json()["id"]
    wait_for(lambda: call("GET", "/batches/ID", batch_id).json()["status"] == "completed", 60)
    call("GET", "/batches")
    batch_id = call("POST", "/batches", json=order | {"defer": True}).json()["id"]
    call("POST", "/batches/ID/start", batch_id)
    batch_id = call("POST", "/batches", json=order | {"defer": True}).json()["id"]
    call("POST", "/batches/ID/cancel", batch_id)
    file_id = call("POST", "/files", files=upload, data={"purpose": "batch"}).json()["id"]
    for route in ("GET /files", "GET /files/ID", "GET /files/ID/content", "DELETE /files/ID"):
        call(*route.split(), file_id)
    return seen


def _metrics(gateway):
    for family in text_string_to_metric_families(gateway.admin.get("/metrics").text):
        if family.name.startswith(("extproc_", "gen_ai_")):
            yield f"metric {family.name} is a {family.type}"
            for sample in family.samples:
                yield f"metric {sample.name}{{{','.join(sorted(sample.labels))}}}"


def _log_fields(gateway):
    for event in ("ready", "request"):
        for line in gateway.logs(event):
            for field, value in line.items():
                yield f"log {event} {field}"
                if field == "usage" and value:
                    yield from (f"log {event} usage.{name}" for name in value)


def _with_placeholders(client, name):
    """A key or channel without its replica's name and its window's start."""
    for replica in client.zrange("extproc:replicas", 0, -1):
        name = name.replace(replica, b"REPLICA")
    return re.sub(r":\d{10}:", ":START:", name.decode())


def _valkey_keys(client):
    for key in client.scan_iter():
        name = _with_placeholders(client, key)
        kind = client.type(key).decode()
        yield f"valkey key {name} is a {kind}"
        if kind == "hash":
            yield from (f"valkey key {name} has {field.decode()}" for field in client.hkeys(key))


def _replica_messages(client, subscription, pod):
    """The shape of every message that was published, field by field."""
    client.publish("end", "")

    def next_message():
        return wait_for(lambda: subscription.get_message(timeout=1))

    while (message := next_message())["channel"] != b"end":
        channel = _with_placeholders(client, message["channel"])
        content = msgspec.msgpack.decode(message["data"])
        if channel != ROUTING_CHANNEL:
            yield from _fields(f"wire {channel} ", content, pod)
            continue
        yield from _fields(f"wire {channel} ", content[:4], pod)
        for part, events in zip(("event", "snapshot"), content[4:6], strict=True):
            for tag, *fields in events:
                # A request's tenant says which flags it must have, and so tells one flag from another.
                whose = "".join(f" of {name}" for name in ("streamer", "batcher") if name in fields)
                yield f"wire {part} {tag}"
                yield from _fields(f"wire {part} {tag}{whose} ", fields, pod)


def _fields(path, value, pod):
    """Each field's position and type, and its value where the traffic above fixes it."""
    if isinstance(value, list):
        for position, item in enumerate(value):
            yield from _fields(f"{path}[{position}]", item, pod)
    elif isinstance(value, dict):
        for key, item in value.items():
            is_field_name = isinstance(key, str) and re.fullmatch("[a-z_]+", key)
            yield from _fields(f"{path}.{key if is_field_name else '*'}", item, pod)
    elif isinstance(value, str):
        is_random = re.search("[0-9a-f]{8}", value)
        yield f"{path}: {'str' if is_random else repr(value.replace(pod.address, 'POD'))}"
    elif isinstance(value, bool):
        yield f"{path}: {value}"
    elif value is not None:
        yield f"{path}: {'bytes' if isinstance(value, bytes) else 'number'}"


def print_interfaces(commit):
    command = command_at(commit)

    def output_of(*arguments):
        environment = os.environ | {"COLUMNS": HELP_COLUMNS}
        return subprocess.check_output([*command, *arguments], env=environment, text=True)

    lines = {*command_line(output_of), *helm_values(tree_at(commit)), *while_serving(command)}
    print(*sorted(lines), sep="\n")


if __name__ == "__main__":
    print_interfaces(sys.argv[1])
