"""The official SDKs, through a real Envoy, against a real llama.cpp server."""

import anthropic
import openai
import pytest

from testkit.https import HttpsFront
from testkit.llama import MODEL, LlamaServer
from testkit.product import Up, pool
from testkit.tenants import key_of, tenant
from testkit.waiting import wait_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK's word on legacy completions

QUESTION = "What is the capital of France?"
PROVIDER_KEY = "sk-of-the-provider"
MESSAGES = [{"role": "user", "content": QUESTION}]


@pytest.fixture(scope="module")
def llama(run_for_module):
    return run_for_module(LlamaServer())


@pytest.fixture(scope="module")
def gateway(run_for_module, llama):
    alias = {"name": "alias", "targets": [{"model": MODEL}]}
    return run_for_module(Up({"pools": [pool(llama)], "models": [alias]}))


def chat_whole(gpt, _claude, model):
    reply = gpt.chat.completions.create(model=model, messages=MESSAGES, max_tokens=10, temperature=0)
    return reply.choices[0].message.content, reply.model


def chat_stream(gpt, _claude, model, **options):
    chunks = list(
        gpt.chat.completions.create(
            model=model, messages=MESSAGES, max_tokens=10, temperature=0, stream=True, **options
        )
    )
    assert all(chunk.choices and chunk.usage is None for chunk in chunks)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), chunks[-1].model


def chat_stream_two_choices(gpt, _claude, model):
    stream = gpt.chat.completions.create(
        model=model, messages=MESSAGES, max_tokens=10, temperature=0, stream=True, n=2
    )
    chunks = [chunk for chunk in stream if chunk.choices[0].index == 0]
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), chunks[-1].model


def chat_stream_with_usage(gpt, _claude, model):
    options = {"max_tokens": 10, "temperature": 0, "stream_options": {"include_usage": True}}
    with gpt.chat.completions.stream(model=model, messages=MESSAGES, **options) as stream:
        chunks = [event.chunk for event in stream if event.type == "chunk"]
    assert chunks[-1].usage.completion_tokens > 0
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]), chunks[-1].model


def completion_stream(gpt, _claude, model):
    prompt = "The capital of France is"
    chunks = list(
        gpt.completions.create(model=model, prompt=prompt, max_tokens=20, temperature=0, stream=True)
    )
    return "".join(chunk.choices[0].text for chunk in chunks), chunks[-1].model


def response_whole(gpt, _claude, model):
    reply = gpt.responses.create(model=model, input=QUESTION, max_output_tokens=16, temperature=0)
    return reply.output_text, reply.model


def response_stream(gpt, _claude, model):
    events = list(
        gpt.responses.create(model=model, input=QUESTION, max_output_tokens=16, temperature=0, stream=True)
    )
    return events[-1].response.output_text, events[-1].response.model


def message_whole(_gpt, claude, model):
    reply = claude.messages.create(
        model=model, messages=MESSAGES, max_tokens=10, extra_body={"temperature": 0}
    )
    return reply.content[0].text, reply.model


def message_stream(_gpt, claude, model):
    with claude.messages.stream(
        model=model, messages=MESSAGES, max_tokens=10, extra_body={"temperature": 0}
    ) as stream:
        reply = stream.get_final_message()
    return reply.content[0].text, reply.model


CALLS = [
    *(chat_whole, chat_stream, chat_stream_two_choices, chat_stream_with_usage, completion_stream),
    *(response_whole, response_stream, message_whole, message_stream),
]


@pytest.mark.parametrize("model", [MODEL, "alias"])
@pytest.mark.parametrize("call", CALLS)
def test_the_sdk_works_and_our_count_is_the_servers_own(gateway, llama, call, model):
    gpt = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0)
    claude = anthropic.Anthropic(base_url=gateway.url, api_key="none", max_retries=0)
    ours, theirs = gateway.metric("extproc_tokens_total", type="output"), llama.tokens_predicted()
    requests = gateway.metric("extproc_requests_total", outcome="ok")

    text, named = call(gpt, claude, model)

    assert "Paris" in text
    assert named == model
    wait_for(lambda: gateway.metric("extproc_requests_total", outcome="ok") == requests + 1)
    counted = gateway.metric("extproc_tokens_total", type="output", source="reported", model=MODEL) - ours
    assert counted == llama.tokens_predicted() - theirs > 0


@pytest.fixture(scope="module")
def gateway_to_provider(run_for_module):
    """Its own pool is empty. Its provider is llama.cpp behind HTTPS, with a private authority and a key."""
    hosted = run_for_module(LlamaServer("--api-key", PROVIDER_KEY))
    apis = ("chat", "completions", "responses", "messages")
    provider = run_for_module(HttpsFront(hosted.address)).provider("hosted", "/v1", apis, apiKeyEnv="KEY")
    config = {
        "pools": [pool(models=["own"])],
        "providers": [provider],
        "models": [
            {
                "name": "alias",
                "targets": [{"model": "own"}],
                "fallbacks": [{"provider": "hosted", "model": MODEL}],
            }
        ],
        "tenants": [tenant("acme", providers=["hosted"])],
        "recordBodies": True,
    }
    return run_for_module(Up(config, env={"KEY": PROVIDER_KEY}))


@pytest.mark.parametrize("call", [chat_stream, completion_stream, response_whole, message_stream])
def test_the_sdk_falls_back_to_a_provider_whose_counts_are_metered(gateway_to_provider, call):
    gateway = gateway_to_provider
    gpt = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key_of("acme"), max_retries=0)
    claude = anthropic.Anthropic(base_url=gateway.url, api_key=key_of("acme"), max_retries=0)
    before = len(gateway.logs("request"))

    text, named = call(gpt, claude, "alias")

    [line] = wait_for(lambda: gateway.logs("request")[before:])
    assert ("Paris" in text, named) == (True, "alias")
    assert (line["model"], line["fallback_reason"]) == (f"hosted/{MODEL}", "no_endpoint")
    assert (line["outcome"], line["usage"]["source"], line["usage"]["output"] > 0) == ("ok", "reported", True)
    labels = {"model": "alias", "target": f"hosted/{MODEL}", "reason": "no_endpoint"}
    assert gateway.metric("extproc_fallbacks_total", **labels) == before + 1
    assert PROVIDER_KEY not in gateway.output() + gateway.admin.get("/requests?model=alias").text


def test_a_stream_keeps_the_timings_that_llama_cpp_sends_unasked(gateway):
    body = {"model": MODEL, "messages": MESSAGES, "max_tokens": 2, "stream": True}
    assert '"timings"' in gateway.http.post("/v1/chat/completions", json=body).text


def test_embeddings_count_their_input(run):
    gateway = run(
        Up({}, "--endpoint", f"http://{run(LlamaServer('--embeddings', '--pooling', 'mean')).address}/v1")
    )
    gpt = openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0)
    assert [model.id for model in gpt.models.list()] == [MODEL]
    reply = gpt.embeddings.create(model=MODEL, input=["one sentence", "and another"])
    assert len(reply.data) == 2
    wait_for(lambda: gateway.metric("extproc_requests_total", operation="embeddings"))
    assert (
        gateway.metric("extproc_tokens_total", type="input", source="reported")
        == reply.usage.prompt_tokens
        > 0
    )


def test_the_tokenizer_takes_an_alias_with_or_without_v1(gateway):
    tokens = gateway.http.post("/v1/tokenize", json={"model": "alias", "content": QUESTION}).json()["tokens"]
    reply = gateway.http.post("/detokenize", json={"model": "alias", "tokens": tokens})
    assert (reply.json()["content"], gateway.settled(reply)["model"]) == (QUESTION, MODEL)


def test_a_path_without_v1_gets_it_unless_it_is_a_native_route(gateway):
    asked = {"model": MODEL, "max_tokens": 1}
    assert gateway.http.post("/messages", json=asked | {"messages": MESSAGES}).json()["type"] == "message"
    assert (
        gateway.http.post("/completions", json=asked | {"prompt": QUESTION}).json()["tokens_predicted"] == 1
    )
