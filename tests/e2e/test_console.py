"""The console in a real Chromium, with a real Envoy and simulated servers behind it."""

import json
import re
import signal
import threading

import pytest
from playwright.sync_api import expect

from testkit.browser import chromium
from testkit.pods import JSON, Pod, Script, json_reply
from testkit.product import Sidecar, Up, chat, pool
from testkit.stores import request_line, sdk, submit
from testkit.tenants import key_of, signed, tenant

CHAT = "/v1/chat/completions"
TOKEN = "open-sesame"
HOSTILE = '<img src=x onerror="document.title=1"><b>bold</b>'

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def shared(run_for_module):
    pod = run_for_module(Pod(["m", HOSTILE]))
    config = {
        "pools": [pool(pod)],
        "tenants": [tenant("acme"), tenant("batcher"), tenant(HOSTILE)],
        "prices": [{"model": "m", "output": 1000}],
        "recordBodies": True,
        "adminToken": TOKEN,
        "dataDir": "data",
    }
    gateway = run_for_module(Up(config))
    gateway.http.headers.update(signed("acme"))
    gateway.http.post(CHAT, json=chat(stream=True, max_tokens=20))
    return gateway, pod


@pytest.fixture
def pod(shared):
    shared[1].script = None
    return shared[1]


@pytest.fixture
def gateway(shared, pod):
    return shared[0]


def watched_page(browser):
    """Fails on a script error, a breach of the content policy, or a request to another origin."""
    page, problems, origins = browser.new_page(), [], set()
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: "Failed to load" in line.text or problems.append(line.text))
    page.on("request", lambda request: origins.add(request.url.split("/")[2]))
    yield page
    page.close()
    assert (problems, len(origins)) == ([], 1)


page = pytest.fixture(watched_page, name="page")
shared_page = pytest.fixture(watched_page, name="shared_page", scope="module")


def sign_in(page, token):
    expect(page.get_by_label("Admin token")).to_be_focused()
    page.keyboard.type(token)
    page.keyboard.press("Enter")


@pytest.fixture
def console(shared_page, gateway):
    is_new = shared_page.url == "about:blank"
    shared_page.mouse.move(0, 0)
    shared_page.goto(f"http://{gateway.admin_address}/")
    if is_new:
        sign_in(shared_page, TOKEN)
    expect(shared_page.locator("#fleet")).to_contain_text("default")
    return shared_page


def open_request(console, reply):
    console.get_by_label("Request id").fill(request_id := reply.headers["x-request-id"])
    expect(console.locator("#requests tbody tr")).to_have_count(1)
    console.get_by_label(f"Open {request_id}").click()
    return console.get_by_role("dialog")


def test_all_data_stays_behind_the_token(gateway):
    for path in ("/", "/console/fleet", "/console/usage?span=live&by=model", "/requests?state=all"):
        reply = gateway.admin.get(path)
        assert reply.status_code == 401 and "acme" not in reply.text
    assert "default-src 'none'" in gateway.admin.get("/").headers["content-security-policy"]


def test_it_asks_for_the_token_and_remembers_it(page, gateway):
    page.goto(f"http://{gateway.admin_address}/")
    sign_in(page, "wrong")
    expect(page.get_by_text("That token was not accepted.")).to_be_visible()
    sign_in(page, TOKEN)
    expect(page.locator("#fleet")).to_contain_text("default")
    page.reload()
    expect(page.get_by_text("Simulated model servers")).to_be_visible()
    assert TOKEN not in page.url


@pytest.mark.parametrize("span", ["Live", "Hour", "Day", "30 days"])
def test_usage_is_charted_by_model_and_tenant(console, span):
    console.get_by_label(span, exact=True).check()
    console.get_by_label("By tenant").check()
    row = console.locator("#usage tbody tr", has_text="acme").locator("td")
    expect(row).to_have_text(["acme", "1", "0", "9", "20", re.compile(r"\d m?s"), "0%", "$0.02"])
    expect(console.locator("#usage svg .series-0 > *")).to_have_count(4)


def test_a_request_opens_by_keyboard_alone(console, gateway, pod):
    reply = gateway.http.post(CHAT, json=chat("Why is the sky blue?", stream=True))
    button = console.get_by_label(f"Open {reply.headers['x-request-id']}")
    expect(button).to_be_visible()
    for _ in range(20):
        if console.evaluate("document.activeElement.closest('#requests')"):
            break
        console.keyboard.press("Tab")
    gateway.http.post(CHAT, json=chat())
    with console.expect_response("**/console/fleet?"):
        pass
    expect(button).to_be_focused()
    console.keyboard.press("Enter")
    dialog = console.get_by_role("dialog")
    for text in (
        "Why is the sky blue?",
        "simulated model server",
        f"{pod.address} was picked",
        "First token",
    ):
        expect(dialog).to_contain_text(text)
    console.keyboard.press("Escape")
    expect(dialog).to_be_hidden()
    expect(button).to_be_focused()


def test_an_open_request_fills_in_when_it_ends(console, gateway, pod):
    release = threading.Event()
    ending = b'data: {"choices":[{"delta":{"content":"At last"},"finish_reason":"stop"}]}\n\n'
    pod.script = Script([b": wait\n\n", release, ending])
    with gateway.http.stream("POST", CHAT, json=chat(stream=True)) as reply:
        dialog = open_request(console, reply)
        expect(dialog).to_contain_text("This shows when the request ends.")
        release.set()
        reply.read()
    expect(dialog.locator(".reply")).to_contain_text("At last")


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/messages", chat([{"type": "text", "text": "Asked"}], system="Told")),
        ("/v1/responses", {"model": "m", "instructions": "Told", "input": "Asked"}),
        ("/v1/completions", {"model": "m", "prompt": ["Told", "Asked"]}),
    ],
)
def test_every_api_reads_as_a_conversation(console, gateway, path, body):
    dialog = open_request(console, gateway.http.post(path, json=body | {"stream": True, "max_tokens": 2}))
    expect(dialog.locator(".turn pre")).to_have_text(["Told", "Asked", "This reply"])


def test_hostile_names_and_prompts_stay_text(console, gateway, pod):
    pod.script = json_reply({"choices": [{"message": {"role": HOSTILE, "content": HOSTILE}}]})
    dialog = open_request(
        console, gateway.http.post(CHAT, json=chat(HOSTILE, HOSTILE), headers=signed(HOSTILE))
    )
    expect(dialog.locator(".turn pre")).to_have_text([HOSTILE, HOSTILE])
    for panel in ("#fleet", "#usage", "#requests"):
        expect(console.locator(panel)).to_contain_text(HOSTILE)
    assert (console.locator("img").count(), console.title()) == (1, "llm-extproc")


def test_a_body_of_any_shape_and_its_error_are_shown(console, gateway, pod):
    pod.script = json_reply({"error": {"message": "No good"}}, 400)
    body = json.dumps({"model": "m", "messages": [None, 7, {"role": {"toString": 1}, "tool_calls": [None]}]})
    dialog = open_request(console, gateway.http.post(CHAT, content=body))
    expect(dialog.locator(".turn pre")).to_contain_text([body, "No good"])


def test_a_batch_shows_its_progress(console, gateway, pod):
    release = threading.Event()
    slow = Script([release, b"{}"], headers=JSON)
    pod.script = lambda received: slow if b"slow" in received.body else None
    with sdk(gateway.address, key_of("batcher")) as client:
        submit(client, [request_line(name) for name in ("a", "b", "slow")])
    panel = console.locator("#batches")
    expect(panel).to_contain_text("in progressbatcher2 of 3 lines")
    release.set()
    expect(panel).to_contain_text("completedbatcher3 of 3 lines")


def test_it_follows_the_systems_light_or_dark(console):
    def brightness():
        return int(re.search(r"\d+", console.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    light = brightness()
    console.emulate_media(color_scheme="dark")
    assert brightness() < 50 < 200 < light


def test_empty_panels_say_what_to_do_and_a_lost_sidecar_shows(page, run):
    sidecar = run(Sidecar({"pools": [pool(name="idle")]}))
    page.goto(f"http://{sidecar.admin_address}/")
    for text in ("The pool idle has no ready pod", "No requests yet", "No usage in the last three minutes"):
        expect(page.get_by_text(text)).to_be_visible()
    expect(page.locator("#batches")).to_contain_text("--data-dir")
    page.get_by_label("Day", exact=True).check()
    expect(page.locator("#usage")).to_contain_text("--data-dir")
    sidecar.stop(signal.SIGKILL)
    expect(page.get_by_role("alert")).to_contain_text("The sidecar does not answer")
