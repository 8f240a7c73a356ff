import codecs

import pytest

from extproc.config import ConfigError, parse_config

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


def test_anchors_and_merges_work():
    config = parse_config(b"tenants:\n- &a {name: a, priority: 3}\n- {<<: *a, name: b}")
    assert [(tenant.name, tenant.priority) for tenant in config.tenants] == [("a", 3), ("b", 3)]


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
