"""The console in a real Chromium, with a real Envoy and simulated servers behind it."""

import json
import re
import signal
import socket
import threading
import time
from contextlib import closing
from decimal import Decimal
from http.client import HTTPConnection

import pytest
from playwright.sync_api import expect

from extproc.domain.ledger import DAY
from testkit.browser import chromium
from testkit.ledgers import fill
from testkit.pods import JSON, Pod, Script, json_reply
from testkit.product import Sidecar, Up, chat, pool
from testkit.services import Valkey
from testkit.stores import command, finish, request_line, sdk, submit
from testkit.tenants import bearer, key_of, signed, tenant

CHAT = "/v1/chat/completions"
TOKEN = "sésame-芝麻"
HOSTILE = '<img src=x onerror="document.title=1"><b>bold</b>'
ON_SQLITE = pytest.mark.parametrize("new_store", ["sqlite"], indirect=True)  # where the store plays no part
TWO_RANKS = b'vllm:num_requests_waiting{engine="0"} 0\nvllm:num_requests_waiting{engine="1"} 0\n'
LONG_NAME = "some-organisation/a-very-long-model-name-70B-Instruct-FP8-dynamic-tuned-for-support"
ARGUMENTS = '{"city":"\\u6771\\u4eac"}'


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def shared(run_for_module):
    pod = run_for_module(Pod(["m", HOSTILE]))
    decoder, prefiller = (run_for_module(Pod(["long"])) for _ in range(2))
    decoder.pages["/metrics"] = Script([TWO_RANKS], headers={})
    config = {
        "pools": [
            pool(pod),
            pool(name="idle", models=["big"], wake={"maxWaitSeconds": 60}),
            pool(decoder, name="pair", prefill={"endpoints": [prefiller.address], "when": "always"}),
        ],
        "models": [{"name": "best", "targets": [{"model": "big"}], "fallbacks": [{"model": "m"}]}],
        "tenants": [
            *map(tenant, ("acme", "batcher", "older", HOSTILE)),
            tenant("noisy", {"requests": 0, "per": "day"}),
        ],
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
    expect(shared_page.locator("#pools")).to_contain_text("default")
    return shared_page


def go_to(console, tab):
    console.get_by_role("navigation").get_by_text(tab).click()
    expect(console.locator("[aria-current]")).to_have_text(tab)


def open_request(console, reply):
    go_to(console, "Requests")
    console.get_by_label("Search requests").fill(request_id := reply.headers["x-request-id"])
    expect(console.locator("#requests tbody tr")).to_have_count(1)
    console.get_by_label(f"Open {request_id}").click()
    return console.get_by_role("dialog")


def test_all_data_stays_behind_the_token(gateway):
    routes = ("summary", "fleet", "usage", "tenants", "tenants/acme")
    for path in ("/", "/requests?state=all", "/batches", *(f"/console/{route}" for route in routes)):
        reply = gateway.admin.get(path)
        assert reply.status_code == 401 and "acme" not in reply.text
    assert "default-src 'none'" in gateway.admin.get("/").headers["content-security-policy"]


def test_it_asks_for_the_token_and_remembers_it(page, gateway):
    page.goto(f"http://{gateway.admin_address}/")
    sign_in(page, "wrong")
    expect(page.get_by_text("That token was not accepted.")).to_be_visible()
    sign_in(page, TOKEN)
    expect(page.locator("#pools")).to_contain_text("default")
    page.reload()
    expect(page.get_by_text("Simulated model servers")).to_be_visible()
    assert TOKEN not in page.url


@pytest.mark.parametrize("span", ["Live", "Hour", "Day", "30 days"])
def test_usage_is_charted_by_model_and_tenant(console, span):
    console.get_by_label(span, exact=True).check()
    console.get_by_label("By tenant").check()
    hits = "0%" if span == "Live" else "–"  # the ledger cannot tell none from not reported
    row = console.locator("#usage tbody tr", has_text="acme").locator("td")
    expect(row).to_have_text(["acme", "1", "0", "0", "9", "20", re.compile(r"\d m?s"), hits, "$0.02"])
    expect(console.locator("#usage svg .series-0 > *")).to_have_count(4)


def test_a_request_opens_by_keyboard_alone(console, gateway, pod):
    reply = gateway.http.post(CHAT, json=chat("Why is the sky blue?", stream=True))
    go_to(console, "Requests")
    button = console.get_by_label(f"Open {reply.headers['x-request-id']}")
    expect(button).to_be_visible()
    for _ in range(40):
        if console.evaluate("document.activeElement.closest('#requests tbody')"):
            break
        console.keyboard.press("Tab")
    gateway.http.post(CHAT, json=chat())
    with console.expect_response("**/console/summary"):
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
    expect(dialog).to_contain_text("The terms are costs")
    console.keyboard.press("Escape")
    expect(dialog).to_be_hidden()
    expect(button).to_be_focused()


def test_an_open_request_fills_in_when_it_ends(console, gateway, pod):
    release = threading.Event()
    ending = b'data: {"choices":[{"delta":{"content":"At last"},"finish_reason":"stop"}]}\n\n'
    pod.script = Script([b": wait\n\n", release, ending])
    with gateway.http.stream("POST", CHAT, json=chat(stream=True)) as reply:
        dialog = open_request(console, reply)
        expect(dialog).to_contain_text(f"{pod.address} was picked")
        expect(dialog).to_contain_text(re.compile(r"Open for[\d.]+ m?s"))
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
    console.keyboard.press("Escape")
    for tab in ("Requests", "Overview", "Fleet", "Tenants"):
        go_to(console, tab)
        expect(console.locator("main")).to_contain_text(HOSTILE, use_inner_text=True)
        assert (console.locator("img").count(), console.title()) == (1, "llm-extproc")
    console.get_by_role("link", name=HOSTILE).click()
    expect(console.locator("#tenant h2")).to_have_text(HOSTILE)


def test_a_key_of_the_config_file_is_not_said_never_to_have_been_used(console, gateway):
    console.goto(f"http://{gateway.admin_address}/#/tenants?tenant=older")
    expect(console.locator("[data-title='Last used']")).to_have_text("not on record")


def test_a_body_of_any_shape_and_its_error_are_shown(console, gateway, pod):
    pod.script = json_reply({"error": {"message": "No good"}}, 400)
    body = json.dumps({"model": "m", "messages": [None, 7, {"role": {"toString": 1}, "tool_calls": [None]}]})
    dialog = open_request(console, gateway.http.post(CHAT, content=body))
    expect(dialog.locator(".turn pre")).to_contain_text([body, "No good"])


def test_unfinished_batches_come_first_and_each_says_how_it_went(console, gateway, pod):
    release = threading.Event()
    slow = Script([release, b"{}"], headers=JSON)
    scripts = {"slow": slow, "bad": json_reply({"error": {"message": "No good"}}, 400)}
    pod.script = lambda received: scripts.get(received.json["messages"][0]["content"])
    with sdk(gateway.address, key_of("batcher")) as client:
        submit(client, [request_line(name) for name in ("a", "b", "slow")])
        submit(client, [request_line("a")], extra_body={"defer": True})
        for _ in range(10):
            client.batches.cancel(submit(client, [request_line("a")], extra_body={"defer": True}).id)
        go_to(console, "Batches")
        expect(console.locator("#unfinished")).to_contain_text("batcherin progress2 of 3 lines")
        expect(console.locator("#unfinished")).to_contain_text("batcherdeferred")
        release.set()
        finish(client, submit(client, [request_line("bad")]))
        submit(client, ["not JSON"])
    ended = console.locator("#ended")
    expect(ended).to_contain_text("every line failed")
    expect(ended).to_contain_text("failedNo line is a valid request.")
    ended.get_by_text("Older").click()
    expect(ended).to_contain_text("batchercompleted3 of 3 lines")


def test_it_follows_the_systems_light_or_dark(console):
    def brightness():
        return int(re.search(r"\d+", console.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    light = brightness()
    console.emulate_media(color_scheme="dark")
    assert brightness() < 50 < 200 < light


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (
            CHAT,
            {
                "messages": [
                    {
                        "role": "assistant",
                        "reasoning_content": "Hm",
                        "tool_calls": [{"id": "c1", "function": {"name": "weather", "arguments": ARGUMENTS}}],
                    },
                    {"role": "tool", "tool_call_id": "c1", "content": "Rain"},
                ]
            },
        ),
        (
            "/v1/messages",
            {
                "messages": [
                    {
                        "role": "assistant",
                        "content": [
                            {"type": "thinking", "thinking": "Hm"},
                            {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "東京"}},
                        ],
                    },
                    {
                        "role": "user",
                        "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "Rain"}],
                    },
                ]
            },
        ),
        (
            "/v1/responses",
            {
                "input": [
                    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm"}]},
                    {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": ARGUMENTS},
                    {"type": "function_call_output", "call_id": "c1", "output": "Rain"},
                ]
            },
        ),
    ],
)
def test_thinking_is_labelled_and_results_are_tied_to_their_calls(console, gateway, path, fields):
    dialog = open_request(console, gateway.http.post(path, json={"model": "m", "max_tokens": 2} | fields))
    expect(dialog.locator(".turn:not(.reply)")).to_have_text(
        ["thinkingHm", 'tool call: weather (c1){"city":"東京"}', "result of weather (c1)Rain"]
    )


def test_failures_give_their_type_and_code_and_outlast_another_tenants_flood(console, gateway, pod):
    pod.script = json_reply({"error": {"type": "BadRequestError", "code": 400}}, 400)
    gateway.http.post(CHAT, json=chat())
    pod.script = Script([b'data: {"error":{"type":"EngineDeadError","code":500}}\n\n'])
    gateway.http.post(CHAT, json=chat(stream=True))
    for _ in range(110):
        assert gateway.http.post(CHAT, json=chat(), headers=signed("noisy")).status_code == 429
    console.get_by_label("By tenant").check()
    noisy = console.locator("#usage tbody tr", has_text="noisy")
    expect(noisy.locator("[data-title^=Refused]")).to_have_text("110")
    console.get_by_label("30 days").check()  # which is longer than the sidecar has been counting
    expect(noisy.locator("[data-title^='Refused since']")).to_have_text("110")
    console.locator("#usage").get_by_role("link", name="acme").click()
    expect(console.locator("#requests")).to_contain_text("400BadRequestError")
    expect(console.locator("#requests")).to_contain_text("200, then failedEngineDeadError: 500")


def test_a_request_says_why_it_fell_back_and_its_link_opens_it_again(console, gateway):
    open_request(console, gateway.http.post(CHAT, json=chat(model="best")))
    console.reload()
    expect(console.get_by_role("dialog")).to_contain_text("best was waking from zero, so it went to m.")
    expect(console.locator("#summary")).to_contain_text("1 waking")


def test_a_split_request_says_why_and_the_fleet_shows_roles_and_ranks(console, gateway):
    dialog = open_request(console, gateway.http.post(CHAT, json=chat(model="long")))
    expect(dialog).to_contain_text(re.compile(r"Its prompt went to [\d.:]+, because its pool always splits"))
    console.keyboard.press("Escape")
    go_to(console, "Fleet")
    console.get_by_role("link", name="pair").click()
    expect(console.locator("#fleet [data-title=Pool] small")).to_have_count(2)
    decoder = console.locator("#fleet tbody tr", has_text="decodes")
    decoder.get_by_text("2 ranks").click()
    with console.expect_response("**/console/fleet"):
        pass
    expect(decoder.get_by_text("Rank 1")).to_be_visible()


def test_a_waiting_request_says_why(console, gateway):
    host, port = gateway.address.split(":")
    with closing(HTTPConnection(host, int(port))) as client:
        client.request("POST", CHAT, json.dumps(chat(model="big")), signed("acme"))
        go_to(console, "Requests")
        console.locator("#requests tbody tr", has_text="queued").click()
        expect(console.get_by_role("dialog")).to_contain_text("because its pool was waking from zero")


def test_a_team_is_onboarded_limited_and_cut_off(console, gateway):
    def press(name):
        console.get_by_role("button", name=name, exact=True).click()

    def ask():
        return gateway.http.post(CHAT, json=chat(max_tokens=20), headers=bearer(secret)).status_code

    go_to(console, "Tenants")
    press("Make a tenant")
    dialog = console.get_by_role("dialog")
    dialog.get_by_label("Name").fill("acme")
    dialog.get_by_label("Monthly budget").fill("0.1")
    press("Make it")
    expect(dialog.get_by_role("alert")).to_contain_text("acme")
    dialog.get_by_label("Name").fill("search")
    press("Make it")

    press("Issue a key")
    dialog.get_by_label("What will use it").fill("ci")
    press("Issue it")
    secret = dialog.get_by_label("Key", exact=True).input_value()
    assert ask() == 200
    press("Done")
    expect(console.locator("#action")).to_be_empty()
    console.reload()
    expect(console.locator(".limits")).to_contain_text("$0.02 of $0.10 this month")
    expect(console.locator("[data-title='Last used']")).not_to_have_text("never")
    assert secret not in console.content()

    press("Change")
    dialog.get_by_label("Size").fill("0.02")
    press("Save")
    expect(console.locator(".limits progress.bad")).to_have_accessible_name("$0.02 of $0.02 this month")
    assert ask() == 429

    press("Revoke")
    expect(dialog).to_contain_text("cannot be undone")
    press("Cancel")
    assert ask() == 429
    press("Revoke")
    press("Revoke it")
    expect(console.locator("#tenant [data-title=State]")).to_have_text("revoked")
    assert ask() == 401


def test_empty_panels_say_what_to_do_and_a_lost_sidecar_shows(page, run):
    provider = {"name": "hosted", "url": "https://localhost", "apis": ["chat"]}  # it is never called
    sidecar = run(Sidecar({"pools": [pool(name="idle")], "providers": [provider]}))
    page.goto(f"http://{sidecar.admin_address}/")
    for text in ("no ready pod", "No usage in the last three minutes", "No tenant has a limit"):
        expect(page.get_by_text(text)).to_be_visible()
    page.get_by_label("Day", exact=True).check()
    expect(page.locator("#usage")).to_contain_text("--data-dir")
    go_to(page, "Fleet")
    expect(page.locator("#fleet tbody tr", has_text="hosted")).to_contain_text("not failing")
    go_to(page, "Batches")
    expect(page.locator("#unfinished")).to_contain_text("--data-dir")
    go_to(page, "Requests")
    expect(page.get_by_text("No requests yet")).to_be_visible()
    sidecar.stop(signal.SIGKILL)
    for panel in ("#summary", "#requests"):
        expect(page.locator(panel).get_by_role("alert")).to_contain_text(
            "does not answer. This is as it was at"
        )


def test_it_says_that_live_figures_lack_the_other_replicas_while_valkey_is_down(page, run):
    valkey = run(Valkey())
    sidecar = run(Sidecar({"pools": [pool(name="idle")]}, "--valkey", valkey.url))
    page.goto(f"http://{sidecar.admin_address}/")
    expect(page.locator("#summary")).to_have_text("0 pods · 1 replica · 0 open, 0 queued")
    valkey.kill()
    expect(page.locator("#summary")).to_contain_text("live figures and limits lack the other replicas")


@pytest.fixture(scope="module")
def many_pods(run_for_module):
    """The first has stopped, the second is frozen, and the third works but has no metrics."""
    pods = [run_for_module(Pod([f"{LONG_NAME}-{number}"])) for number in range(60)]
    pods[0].close()
    unanswered = run_for_module(socket.socket())  # bound, so that nothing else takes the port
    unanswered.bind(("127.0.0.1", 0))
    pods[0].address = f"127.0.0.1:{unanswered.getsockname()[1]}"
    pods[1].pages["/metrics"] = Script([], hold_headers=600)
    pods[2].pages["/metrics"] = json_reply({}, 404)
    return pods


@pytest.fixture(scope="module")
def large(run_for_module, new_store, many_pods):
    """An open admin port, with 2,000 tenants who each used it on each of 28 days: over one report's rows."""
    store = new_store()
    tenants = [
        {"name": f"team-{number}", "limits": [{"spend": 4000, "per": "day"}]} for number in range(2000)
    ]
    config = {
        "pools": [pool(*reversed(many_pods))],
        "tenants": tenants,
        "prices": [{"model": "*", "input": 1}],
    }
    sidecar = run_for_module(Sidecar(config | {"auth": "keys"}, *store.flags))
    fill(store, 56_000, 2000, (int(time.time()) // DAY - 28) * DAY, 28)
    return sidecar, store


def test_a_month_of_many_tenants_is_whole_and_never_stands_under_another_label(page, large):
    sidecar, store = large
    [(cost,)] = store.sql("SELECT sum(cost) FROM usage")
    page.goto(f"http://{sidecar.admin_address}/#/overview?by=tenant&span=month")
    usage = page.locator("#usage")
    expect(usage).to_contain_text(f"Spend${int(cost) / 1e9:,.2f}")
    _, *arguments = usage.locator("code").inner_text().split()
    same_span = json.loads(
        command(*arguments, "--format", "json", "--admin-url", sidecar.admin_address).stdout
    )
    assert sum(Decimal(row["cost"]) for row in same_span) * 10**9 == cost
    usage.get_by_text("Next").click()
    expect(usage).to_contain_text("11–20 of 2,000 tenants")
    page.get_by_label("Search usage").fill("TEAM-1999")
    page.reload()
    expect(usage.locator("tbody .name")).to_have_text(["team-1999"])

    held = []
    page.route("**/console/usage*", lambda route: held.append(route))
    with page.expect_request("**/console/usage?by=tenant&span=day"):
        page.get_by_label("Day", exact=True).check()
    expect(usage).to_have_text("Loading…")
    held[-1].abort()
    expect(usage).to_have_text("The sidecar does not answer.")
    page.unroute_all(behavior="ignoreErrors")


@ON_SQLITE
def test_one_of_many_is_found_and_all_fits_a_phone(page, large, many_pods):
    def is_all_visible():
        cut = "(node) => node.clientWidth && node.scrollWidth > node.clientWidth + 1"
        return page.evaluate(f"![...document.querySelectorAll('html, .card, td')].some({cut})")

    page.goto(f"http://{large[0].admin_address}/#/tenants")
    page.locator("#tenants th").get_by_text("Tenant").click()
    page.locator("#tenants").get_by_text("Last").click()
    expect(page.locator("#tenants tbody tr").last).to_contain_text("team-1999$0.00 of $4,000.00 today")

    page.locator("#summary").get_by_text("2 unreachable").click()
    pods = page.locator("#fleet .card").last.locator("tbody tr")
    expect(pods).to_have_count(25)
    for pod in many_pods[:2]:
        expect(pods.and_(page.locator(":nth-child(-n+2)")).filter(has_text=pod.address)).to_contain_text(
            "unreachable"
        )
    for width in (1366, 1024, 390):
        page.set_viewport_size({"width": width, "height": 800})
        assert is_all_visible()
    page.get_by_label("Search pods").fill("no metrics")
    expect(pods.locator("[data-title=Models]")).to_have_text([f"{LONG_NAME}-2"])


@ON_SQLITE
def test_another_sites_page_cannot_write_to_an_open_admin_port(browser, large, pod):
    sidecar, _ = large
    url = f"http://{sidecar.admin_address}/v1/organization/projects"
    pod.script = Script([b"<title>Another site</title>"], headers={"content-type": "text/html"})
    post = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).then(Boolean)"
    with browser.new_page() as page:
        for name, origin in (("theirs", pod.address), ("ours", sidecar.admin_address)):
            page.goto(f"http://{origin}/")
            page.evaluate(post, [url, json.dumps({"name": name})])
    made = [len(sidecar.admin.get(url, params={"name": name}).json()["data"]) for name in ("theirs", "ours")]
    assert made == [0, 1]
