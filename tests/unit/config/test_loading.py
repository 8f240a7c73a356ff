import codecs

import pytest

from extproc.config import ConfigError, load_config, parse_config

FILE = """\
pools:
  - name: llama
    selector: app=vllm-llama   # é
    ports: [8000]

models:
  - name: chat
    targets: [{model: meta-llama/Llama-3.1-8B-Instruct, weight: 90}, {model: my-lora, weight: 10}]
tenants:
  - name: acme
    keys: ["sha256:HEX"]
    limits: [{tokens: 200000, per: minute}, {requests: 600, per: minute}]
""".replace("HEX", "ab" * 32)


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + FILE.encode(),
        FILE.replace("\n", "\r\n").encode(),
        FILE.encode("utf-16"),
        f"\n\n---\n{FILE}\nprices:\n---\n".encode(),
        FILE.rstrip().replace("200000", "200_000").encode(),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(saved):
    config = parse_config(saved)
    assert config == parse_config(FILE.encode())
    assert config.tenants[0].limits[0].tokens == 200000


def test_names_that_yaml_would_take_for_other_types_stay_text():
    config = parse_config(b"models: [{name: no, targets: [{model: 3.10}, {model: 2024_01}]}]")
    assert [config.models[0].name, *(target.model for target in config.models[0].targets)] == [
        "no",
        "3.10",
        "2024_01",
    ]


@pytest.mark.parametrize("unset", ["{priority: }", "{priority: , limits: []}", "{priority: null}"])
def test_a_key_in_braces_may_be_left_without_a_value(unset):
    assert parse_config(f"tenantDefaults: {unset}".encode()) == parse_config(b"tenantDefaults: {}")


def test_anchors_and_merges_work():
    config = parse_config(b"tenants:\n- &a {name: a, priority: 3}\n- {<<: *a, name: b}")
    assert [(tenant.name, tenant.priority) for tenant in config.tenants] == [("a", 3), ("b", 3)]


PROVIDER = "providers: [{name: p, url: 'https://api.example.com/v1/', apis: [chat], apiKeyEnv: P_KEY}]\n"
LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (FILE.replace("ports", "portz"), r"line 4: pools\[0\].portz: unknown key"),
        (FILE.replace("8000", "80000"), r"line 4: pools\[0\].ports\[0\]: .*65535"),
        (FILE.replace("minute", "week"), r"line 12: tenants\[0\].limits\[0\].per: .*week"),
        (FILE.replace("ports: [8000]", "endpoints: []"), r"line 2: pools\[0\]: set exactly one"),
        (FILE + "tenantHeader: x-team", "not both"),
        (FILE + "pools: []", "line 13: .*`pools` appears twice"),
        (FILE.replace("    ports", "\tports"), "line 4: .*a tab"),
        ("pools: [{name: a, endpoints: [vllm]}]", "`vllm` is not HOST:PORT"),
        ("pools: [{name: a, endpoints: ['https://vllm:1']}]", "only plain http"),
        ("pools: [{name: a, endpoints: []}, {name: a, endpoints: []}]", "pool `a` appears 2 times"),
        ("prices: [{model: m, input: -1}]", "between 0 and"),
        (PROVIDER.replace("https", "http"), r"providers\[0\]: `url` must be https"),
        (PROVIDER.replace("api.example.com", "10.0.0.1"), "with a DNS name"),
        (PROVIDER.replace("api.", "me:secret@api."), "`url` must be https"),
        (PROVIDER.replace(".com", ".com:70000"), "Port out of range"),
        (PROVIDER.replace("chat", "images"), r"providers\[0\].apis\[0\]"),
        (PROVIDER + "tenantDefaults: {providers: [q]}", "names the provider `q`"),
        ("models: [{name: a, targets: [{model: m}], fallbacks: [{provider: p, model: m}]}]", "provider `p`"),
        ("models: [{name: a, targets: [{model: m}], fallbackAfterSeconds: 0}]", "needs `fallbacks`"),
        ("pools: [{name: a, endpoints: [], wake: {}}]", "`wake` needs `models`"),
        ("routing: {retryOn: [200]}", r"routing.retryOn\[0\]"),
        ("tenantDefaults: {limits: [{spend: 1,250, per: month}]}", "line 1: .*a comma ends a number"),
        ("prices: [{model: m, input: 0,25 }]", "a comma ends a number"),
        ("tenantDefaults: {limits: [{spend: 1, per: day, reportOnly}]}", "no colon"),
        (FILE.replace("200000", "200.000"), "line 12: .*`tokens` is a whole number"),
        ("- a list", "one mapping"),
        ("a:\n" + "- " * 100_000, "nest"),
        (LAUGHS, "more than 500000 values"),
    ],
    ids=lambda value: value[-30:],
)
def test_an_error_names_the_key_and_its_place(text, error):
    with pytest.raises(ConfigError, match=error):
        parse_config(text.encode())


def test_a_key_pasted_in_place_of_its_hash_is_not_echoed():
    with pytest.raises(ConfigError, match="sha256") as raised:
        parse_config(b"tenants: [{name: a, keys: [sk-secret]}]")
    assert "sk-secret" not in str(raised.value)


def test_a_key_pasted_in_place_of_its_variable_is_not_echoed():
    with pytest.raises(ConfigError, match="apiKeyEnv") as raised:
        parse_config(PROVIDER.replace("P_KEY", "gsk_secret").encode())
    assert "gsk_secret" not in str(raised.value)


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "config.yaml").write_text(text)
        return load_config(tmp_path / "config.yaml")

    return load


@pytest.mark.parametrize(("value", "state"), [(" ", "is unset or empty"), ("a\nb", "holds more than")])
def test_a_key_that_cannot_be_sent_is_an_error_that_names_its_variable(load, monkeypatch, value, state):
    monkeypatch.setenv("P_KEY", value)
    with pytest.raises(ConfigError, match=f"the provider `p` takes its key from P_KEY, which {state}"):
        load(PROVIDER)


def test_a_providers_key_goes_in_the_header_of_each_api_and_in_no_repr(load, monkeypatch):
    monkeypatch.setenv("P_KEY", "hunter2\n")
    config = load(PROVIDER)
    (provider,) = config.providers
    assert (provider.host, provider.port, provider.path_prefix) == ("api.example.com", 443, "/v1")
    assert provider.credentials("chat") == {"authorization": "Bearer hunter2"}
    assert provider.credentials("messages") == {"x-api-key": "hunter2"}
    assert "hunter2" not in repr(config)
    (azure,) = load(PROVIDER.replace("apis", "apiKeyHeader: api-key, apis")).providers
    assert azure.credentials("chat") == {"api-key": "hunter2"}


def test_a_pools_own_key_beats_the_common_one(load, monkeypatch):
    monkeypatch.setenv("A_KEY", "own")
    config = load("upstreamApiKey: common\npools: [{name: a, endpoints: [], apiKeyEnv: A_KEY}]")
    assert [config.api_key_for(name) for name in "ab"] == ["own", "common"]


@pytest.mark.parametrize(("file", "cause"), [(__file__, "no PEM certificate"), ("/absent", "No such file")])
def test_an_authority_that_cannot_be_read_is_an_error(load, file, cause):
    with pytest.raises(ConfigError, match=f"`caFile` of the provider `p`: .*{cause}"):
        load(PROVIDER.replace("apiKeyEnv: P_KEY", f"caFile: '{file}'"))
