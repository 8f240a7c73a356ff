"""Writes the chart's values.schema.json: the sidecar's own settings, and those that only the chart has.

Run `.venv/bin/python deploy/helm/values_schema.py` after changing either.
"""

import json
from pathlib import Path
from typing import Any

import msgspec
import yaml

from extproc.config.schema import Config
from extproc.config.upstreams import PROVIDER_URL

Schema = dict[str, Any]

OUTPUT = Path(__file__).parent / "llm-extproc/values.schema.json"
SET_BY_THE_CHART = ("listen", "grpcListen", "apiListen", "adminListen", "configMap", "dataDir")
# Defaults that a user may take away, and those that `--reuse-values` from release 1 does not have.
MAY_BE_ABSENT = ("resources", "podSecurityContext", "mergeType", "replicas", "grpc", "keda")

TEXT: Schema = {"type": "string"}
NAME: Schema = {"type": "string", "minLength": 1}
FLAG: Schema = {"type": "boolean"}
POSITIVE: Schema = {"type": "integer", "minimum": 1}
COUNT: Schema = {"type": "integer", "minimum": 0}
PORT: Schema = POSITIVE | {"maximum": 65535}
OBJECT: Schema = {"type": "object"}
NOT_EMPTY: Schema = {"minItems": 1}
LABELS: Schema = {"type": "object", "additionalProperties": TEXT}
MONEY: Schema = {
    "type": ["number", "string"],
    "minimum": 0,
    "maximum": 10**6,
    "pattern": r"^\d{1,6}(\.\d+)?$",
}


def matching(pattern: str) -> Schema:
    return {"type": "string", "pattern": f"^({pattern})$"}


def one_of(*values: str) -> Schema:
    return {"enum": list(values)}


def list_of(item: Schema, **rules: Any) -> Schema:
    return {"type": "array", "items": item, **rules}


def section(*required: str, **properties: Schema) -> Schema:
    schema = {"type": "object", "additionalProperties": False, "properties": properties}
    return schema | {"required": list(required)} if required else schema


def exactly_one(*keys: str) -> list[Schema]:
    return [{"required": [key], "properties": {key: {"not": {"type": "null"}}}} for key in keys]


def secret(text: Schema = TEXT) -> Schema:
    return section("secretName", "key", secretName=NAME, key=NAME) | text | {"type": ["string", "object"]}


OBJECTS = list_of(OBJECT)
SWITCH = section(enabled=FLAG)
DNS_LABEL = matching("[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")
DNS_NAME_OR_EMPTY = matching("([a-z0-9]([a-z0-9.-]*[a-z0-9])?)?")
HOSTNAMES = list_of(matching(r"(\*\.)?[a-z0-9]([a-z0-9.-]*[a-z0-9])?"), maxItems=16)
DURATION = matching("([0-9]{1,5}(h|m|s|ms)){1,4}")
MERGE_TYPE = one_of("StrategicMerge", "JSONMerge", "")
DATE_OR_TIME = matching(
    r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])([T ]\d\d:\d\d(:\d\d)?(Z|[+-]\d\d:\d\d)?)?"
)
KEY_HASH = matching("sha256:[0-9a-fA-F]{64}")

CHART_VALUES: dict[str, Schema] = {
    "gateway": section(
        name=DNS_NAME_OR_EMPTY,
        namespace=DNS_NAME_OR_EMPTY,
        sectionName=DNS_NAME_OR_EMPTY,
        hostnames=HOSTNAMES,
        inspect=FLAG,
        envoyNamespace=DNS_LABEL,
        envoyPodLabels=LABELS,
    ),
    "mode": one_of("shadow", "meter", "steer", "picker"),
    **dict.fromkeys(("adminToken", "upstreamApiKey", "database", "valkey"), secret()),
    "persistence": section(enabled=FLAG, size=NAME, storageClass=TEXT, existingClaim=TEXT),
    "autoscaling": section(
        enabled=FLAG,
        minReplicas=POSITIVE,
        maxReplicas=POSITIVE,
        targetCPUUtilization=POSITIVE,
        metrics=OBJECTS,
    ),
    "keda": section(
        prometheusUrl=matching(r"(https?://\S+)?"),
        matchers=TEXT,
        authenticationRef=section(
            name=NAME, kind=one_of("TriggerAuthentication", "ClusterTriggerAuthentication")
        ),
        authModes=NAME,
    ),
    # The password goes into a URL as it is.
    "bundledValkey": section(
        image=NAME,
        password=secret(matching("[A-Za-z0-9._~-]*")),
        tolerations=OBJECTS,
        priorityClassName=TEXT,
        **dict.fromkeys(("resources", "affinity"), OBJECT),
        **dict.fromkeys(("podLabels", "podAnnotations", "nodeSelector"), LABELS),
    ),
    **dict.fromkeys(("batchRoute", "podDisruptionBudget"), SWITCH),
    "httpRoute": section(enabled=FLAG, annotations=LABELS),
    "service": section(annotations=LABELS),
    "clientTrafficPolicy": section(enabled=FLAG, requestReceivedTimeout=DURATION),
    "existingRoutes": list_of(section("name", name=NAME, namespace=DNS_LABEL, sectionName=NAME)),
    "envoyExtensionPolicy": section(enabled=FLAG, mergeType=MERGE_TYPE, extProcBefore=OBJECTS, failOpen=FLAG),
    "backendTrafficPolicy": section(
        enabled=FLAG,
        mergeType=MERGE_TYPE,
        streamIdleTimeout=DURATION,
        requestBufferMode=one_of("BufferAndLimit", "LimitOnly"),
    ),
    "securityPolicy": section(
        mergeType=one_of("StrategicMerge", "JSONMerge"),
        **dict.fromkeys(("jwt", "apiKeyAuth", "basicAuth", "extAuth", "oidc"), OBJECT),
        **dict.fromkeys(("authorization", "cors", "csrf"), OBJECT),
    ),
    "tokenRateLimit": section(
        enabled=FLAG,
        tokens=POSITIVE | {"maximum": 2**32 - 1},
        unit=one_of("Second", "Minute", "Hour", "Day", "Month", "Year"),
    ),
    "networkPolicy": section(enabled=FLAG, adminFrom=OBJECTS),
    "rbac": section(create=FLAG),
    "serviceAccount": section(create=FLAG, name=DNS_NAME_OR_EMPTY, annotations=LABELS),
    "monitoring": section(
        **dict.fromkeys(("scrapeAnnotations", "serviceMonitor", "envoyPodMonitor"), FLAG),
        **dict.fromkeys(("prometheusRule", "dashboard"), FLAG),
        interval=DURATION,
        runbookUrl=matching(r"[^\s\"'#]+"),
        labels=LABELS,
    ),
    "image": section(
        repository=NAME,
        tag=TEXT,
        digest=matching("(sha256:[0-9a-f]{64})?"),
        pullPolicy=one_of("Always", "IfNotPresent", "Never"),
    ),
    **dict.fromkeys(("resources", "podSecurityContext", "affinity", "global"), OBJECT),
    **dict.fromkeys(("podLabels", "podAnnotations", "nodeSelector"), LABELS),
    **dict.fromkeys(("imagePullSecrets", "tolerations", "topologySpreadConstraints"), OBJECTS),
    **dict.fromkeys(("commonLabels", "commonAnnotations"), LABELS),
    **dict.fromkeys(("initContainers", "extraContainers"), OBJECTS),
    **dict.fromkeys(("extraEnv", "extraVolumes", "extraVolumeMounts"), OBJECTS),
    **dict.fromkeys(("priorityClassName", "fullnameOverride"), TEXT),
    "enabled": FLAG,  # a parent chart's condition
}


def for_helm(node: Any) -> Any:
    """msgspec's schema, with Go's regular expressions and with money as YAML gives it."""
    if isinstance(node, list):
        return [for_helm(item) for item in node]
    if not isinstance(node, dict):
        return node.replace(r"\Z", "$") if isinstance(node, str) else node
    if node.get("format") == "decimal":
        return MONEY
    noise = ("title", "description", "default")
    return {key: for_helm(value) for key, value in node.items() if key not in noise and value != []}


def requiring(defaults: dict[str, Any], schema: Schema, types: Schema) -> Schema:
    """Helm deletes the default of a key that is left empty, which a template would read as 0 or as off."""
    if "$ref" in schema:
        schema = types[schema["$ref"].rpartition("/")[2]]
    kept = {key: value for key, value in defaults.items() if value and key not in MAY_BE_ABSENT}
    inner = {
        key: requiring(value, schema["properties"][key], types)
        for key, value in kept.items()
        if isinstance(value, dict)
    }
    required = [key for key in kept if key not in inner or "required" in inner[key]]
    return (
        schema | {"properties": schema["properties"] | inner} | ({"required": required} if required else {})
    )


def values_schema() -> Schema:
    _, components = msgspec.json.schema_components([Config], ref_template="#/definitions/{name}")
    types = for_helm(components)
    settings = types.pop("Config")["properties"]

    # The rules that the sidecar checks in code.
    types["Pool"]["oneOf"] = exactly_one("selector", "inferencePool", "endpoints")
    host = r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9._-]+)"
    types["Pool"]["properties"] |= {
        "endpoints": list_of(matching(rf"({host}:\d{{1,5}}|http://{host}(:\d{{1,5}})?)(/v1)?/?")),
        "namespace": DNS_LABEL,
        "hostnames": HOSTNAMES,
        "service": section("name", name=DNS_LABEL, port=PORT, portName=TEXT),
        "keda": section(
            *("deployment", "maxReplicas", "requestsPerPod"),
            deployment=NAME,
            minReplicas=COUNT,
            maxReplicas=POSITIVE,
            requestsPerPod=POSITIVE,
            cooldownSeconds=COUNT,
        ),
        "apiKey": secret(NAME),
    }
    types["Prefill"]["not"] = {"required": ["selector", "endpoints"]}
    types["Pool"]["dependencies"] = {"wake": {"required": ["models"], "properties": {"models": NOT_EMPTY}}}
    del types["Provider"]["properties"]["caFile"]  # Envoy's pods do not have our files
    types["Provider"]["properties"] |= {
        "url": matching(PROVIDER_URL),
        "apiKey": secret(NAME),
        "caConfigMap": NAME,
    }
    types["Alias"]["properties"]["targets"]["contains"] = {"properties": {"weight": POSITIVE}}
    types["Limit"]["allOf"] = [
        {"oneOf": exactly_one("requests", "tokens", "spend", "concurrent")},
        {"oneOf": exactly_one("per", "concurrent")},
    ]
    types["Key"]["properties"] |= {"hash": KEY_HASH, "expires": DATE_OR_TIME}
    types["Tenant"]["properties"]["keys"] = list_of({"anyOf": [KEY_HASH, {"$ref": "#/definitions/Key"}]})
    types["Tls"]["properties"]["secretName"] = NAME
    types["Tls"]["dependencies"] = {
        "certFile": {"required": ["keyFile"], "properties": {"selfSigned": {"const": False}}},
        "keyFile": ["certFile"],
    }

    kept = {key: value for key, value in settings.items() if key not in SET_BY_THE_CHART}
    draft = {"$schema": "http://json-schema.org/draft-07/schema#"}
    defaults = yaml.safe_load(OUTPUT.with_name("values.yaml").read_text())
    values = requiring(defaults, section(**kept | CHART_VALUES), types)
    values["if"] = {
        "properties": {"autoscaling": {"properties": {"enabled": {"const": True}}, "required": ["enabled"]}}
    }
    values["else"] = {"required": ["replicas"]}
    return draft | values | {"definitions": types}


def as_text() -> str:
    return json.dumps(values_schema(), indent=1) + "\n"


if __name__ == "__main__":
    OUTPUT.write_text(as_text())
