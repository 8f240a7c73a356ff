"""No engine control reaches a pod when enforcing, however it is written, and all else does."""

import json
import re

import pytest

from extproc.formats.engine_controls import CONTROLS
from testkit.chat import ENFORCING, KEY, chat, error_of
from testkit.coding_agents import AGENTS
from testkit.programs import ROOT
from testkit.simulated_envoy import BUFFERED, DUPLEX
from testkit.stream import running
from testkit.tenants import key_of, signed, tenant

CHAT = "/v1/chat/completions"
REFUSED = (400, "engine_field_not_allowed")


def names(place, action):
    rows = [each for each in CONTROLS if (each.place, each.action) == (place, action)]
    return [name for row in rows if not (row.only_dialects or row.only_value) for name in row.names]


def nested(name, value):
    outer, _, inner = name.partition(".")
    return {outer: {inner: value} if inner else value}


def with_members(text):
    """A chat request that begins with these members, written as given."""
    return b"{%s,%s" % (text.encode(), chat()[1:])


async def send(body, headers=None, *, path=CHAT, config=ENFORCING, mode=BUFFERED, engine="vllm"):
    async with running(config, engine=engine) as rig:
        envoy = rig.open(mode)
        await envoy.request(body, KEY | (headers or {}), path=path)
        return envoy


def assert_refused_by_name(envoy, name):
    assert error_of(envoy.client) == REFUSED
    assert f"`{name}`" in json.loads(envoy.client.body)["error"]["message"]
    assert envoy.upstream.body == b""


def test_the_manual_lists_the_table():
    page = (ROOT / "docs/engine-controls.md").read_text()
    rows = re.findall(r"^\| (`.*?`) \| (\w+) \| (\w+) \| (.*?) \| (.*?) \|$", page, re.MULTILINE)
    assert len(rows) == len(CONTROLS)
    for (listed, place, action, engines, effect), control in zip(rows, CONTROLS, strict=True):
        assert tuple(re.findall(r"`(.*?)`", listed)) == control.names
        assert (place, action, engines) == (control.place, control.action, control.engines)
        assert effect.lower().startswith(control.effect.lower())


@pytest.mark.parametrize("name", names("field", "refused"))
async def test_a_field_that_cannot_be_dropped_is_refused_by_name(name):
    assert_refused_by_name(await send(chat(**nested(name, "x"))), name)


@pytest.mark.parametrize("value", [0, -5, ""])
@pytest.mark.parametrize("name", names("field", "dropped"))
async def test_a_harmless_field_is_dropped_and_nothing_else_changes(name, value):
    assert (await send(chat(**{name: value}))).upstream.body == chat()


@pytest.mark.parametrize("mode", [BUFFERED, DUPLEX])
@pytest.mark.parametrize("name", names("header", "dropped"))
async def test_a_header_is_dropped(name, mode):
    name = name.replace("*", "rid")
    upstream = (await send(chat(), {name: "-5", "x-team": "a"}, mode=mode)).upstream
    assert upstream.headers.get(name) != "-5"
    assert (upstream.headers["x-team"], upstream.body) == ("a", chat())


@pytest.mark.parametrize(
    ("members", "name"),
    [
        (r'"lora\u005fpath":"sql"', "lora_path"),
        ('"lora_path":null,"lora_path":"sql"', "lora_path"),
        ('"x":NaN, "lora_path" : "sql"', "lora_path"),
        ('"bootstrap_room":0', "bootstrap_room"),
        ('"vllm_xargs":{"kv_transfer_params":"x"}', "vllm_xargs.kv_transfer_params"),
        (
            r'"extra_body":{"vllm_xargs":{"\u0065c_transfer_params":1}}',
            "extra_body.vllm_xargs.ec_transfer_params",
        ),
        ('"sampling_params":[1,{},{"stream_interval":99}]', "sampling_params.stream_interval"),
        ('"vllm_xargs":{' + ",".join(f'"{key}":0' for key in range(1001)) + "}", "vllm_xargs"),
        ('"sampling_params":[' + "{}," * 30_000 + "{}]", "sampling_params"),
        (r'"padding":"max\u005flength"', "padding"),
    ],
    ids=lambda text: text[:40],
)
async def test_no_spelling_or_nesting_hides_a_refused_field(members, name):
    assert_refused_by_name(await send(with_members(members)), name)


@pytest.mark.parametrize(
    ("members", "left"),
    [
        (r'"priority":-1,"user":"u","pri\u006frity":-2', '"user":"u"'),
        ('"lora_path":"sql","user":"u","lora_path":null', '"user":"u"'),
        ('"lora":[],"use_beam_search":false,"kv_transfer_params":{},"user":"u"', '"user":"u"'),
        ('"custom_params":{"supernode_peer":"a:1","budget":2},"rid":"a"', '"custom_params":{"budget":2}'),
        ('"extra_body":{"rid":"a"},"extra_body":{"rid":"b"}', '"extra_body":{},"extra_body":{}'),
    ],
)
async def test_every_copy_of_a_dropped_or_empty_field_goes(members, left):
    assert (await send(with_members(members))).upstream.body == with_members(left)


async def test_sampling_options_template_arguments_and_unknown_fields_pass_untouched():
    body = chat(
        n=2,
        top_k=3,
        padding="do_not_pad",
        chat_template_kwargs={"enable_thinking": False, "priority": 1, "lora": "x"},
        vllm_xargs={"ngram_size": 3},
        metadata={"lora_path": "sql"},
        future_option={"priority": 1},
    )
    assert (await send(body)).upstream.body == body


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
async def test_choices_are_dropped_where_the_api_has_none(path):
    assert (await send(chat(n=4), path=path)).upstream.body == chat()


@pytest.mark.parametrize("query", ["autoload=true", "beta=true&%61utoload=1"])
async def test_a_query_parameter_is_refused(query):
    assert_refused_by_name(await send(chat(), path=f"{CHAT}?{query}"), "autoload")


async def test_a_passthrough_path_is_screened_too():
    config = ENFORCING | {"passthroughPaths": ["/generate"]}
    assert_refused_by_name(await send(chat(lora_path="sql"), path="/generate", config=config), "lora_path")


async def test_a_batch_line_is_refused_for_good():
    async with running(ENFORCING) as rig:
        attempt = await rig.run_line(chat(lora_path="sql"), tenant="acme")
    response = attempt.output["response"]
    assert (response["status_code"], response["body"]["error"]["code"], attempt.retryable) == (
        *REFUSED,
        False,
    )


async def test_only_the_controls_that_are_allowed_pass():
    config = ENFORCING | {"requests": {"allowEngineFields": ["lora_path", "x-override-rid"]}}
    headers = {"x-override-rid": "a", "x-override-bootstrap-host": "b"}
    upstream = (await send(chat(lora_path="sql", rid="a"), headers, config=config)).upstream
    assert upstream.body == chat(lora_path="sql")
    assert upstream.headers.keys() & headers == {"x-override-rid"}


async def test_everything_passes_when_not_enforcing():
    body = chat(lora_path="sql", priority=-5)
    upstream = (await send(body, {"x-data-parallel-rank": "1"}, config={})).upstream
    assert (upstream.body, upstream.headers["x-data-parallel-rank"]) == (body, "1")
    assert "x-vllm-priority" not in upstream.headers


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ("vllm", {"x-vllm-priority": "-10"}),
        ("sglang", {"x-override-priority": "10"}),
        ("llama.cpp", {}),
        ("", {}),
    ],
)
async def test_the_engine_gets_the_tenants_priority_in_its_own_terms(engine, expected):
    claims = {"x-vllm-priority": "-99", "x-override-priority": "99"}
    config = {"tenants": [tenant("acme", priority=10)]}
    headers = (await send(chat(), claims, config=config, engine=engine)).upstream.headers
    assert {name: value for name, value in headers.items() if name in claims} == expected


@pytest.mark.parametrize(("sent", "expected"), [(chat(priority=-5), None), (chat(), "0")])
async def test_our_priority_gives_way_to_a_clients_own_where_that_is_allowed(sent, expected):
    upstream = (
        await send(sent, config=ENFORCING | {"requests": {"allowEngineFields": ["priority"]}})
    ).upstream
    assert (upstream.body, upstream.headers.get("x-vllm-priority")) == (sent, expected)


@pytest.mark.parametrize("others", [{}, signed("acme")], ids=["alone", "beside authorization"])
async def test_azures_key_header_is_taken_and_removed(others):
    async with running(ENFORCING) as rig:
        envoy = rig.open()
        await envoy.request(chat(), {"api-key": key_of("acme"), **others})
    assert envoy.upstream.headers["x-extproc-tenant"] == "acme"
    assert key_of("acme") not in str(envoy.upstream.headers)


@pytest.mark.parametrize("agent", AGENTS.values(), ids=AGENTS)
async def test_a_coding_agents_request_passes_untouched(agent):
    body = json.dumps({"model": "llama", **agent["body"]}).encode()
    upstream = (await send(body, agent["headers"], path=agent["path"])).upstream
    assert upstream.body == body
    assert agent["headers"].items() <= upstream.headers.items()


@pytest.mark.slow
def test_no_parameter_of_the_official_sdks_is_refused():
    import anthropic.types  # which takes seconds
    import openai.types
    from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
    from openai.types.responses.response_create_params import ResponseCreateParamsBase as ResponseParams

    shapes = (
        ChatParams,
        ResponseParams,
        openai.types.completion_create_params.CompletionCreateParamsBase,
        openai.types.EmbeddingCreateParams,
        anthropic.types.message_create_params.MessageCreateParamsBase,
    )
    parameters = {name for shape in shapes for name in shape.__annotations__}
    assert {"messages", "input", "prompt"} <= parameters
    assert parameters.isdisjoint(names("field", "refused"))
