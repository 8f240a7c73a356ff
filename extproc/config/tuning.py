"""The sections that tune one part of the sidecar each, such as `admission` or `log`."""

from typing import Annotated, Literal

from msgspec import Meta

from extproc.config.section import NEEDS_RESTART, Count, Name, Positive, Seconds, Section

MIB = 1024 * 1024
MAX_TOKENS_PER_CHUNK = 32  # a stream that is abandoned has up to so many tokens that no chunk counted

# As a browser sends it, with no path. `*` is any origin, and `*.` any subdomain.
Origin = Annotated[str, Meta(pattern=r"^(\*|https?://(\*\.)?[a-z0-9-]+(\.[a-z0-9-]+)*(:[0-9]{1,5})?)\Z")]


class Cors(Section, frozen=True):
    origins: Annotated[tuple[Origin, ...], Meta(max_length=64)] = ()


class Requests(Section, frozen=True):
    max_body_bytes: Annotated[int, Meta(ge=1024, le=1024 * MIB)] = 32 * MIB
    max_buffered_bytes: Positive = 128 * MIB
    deadline_seconds: Seconds | None = None
    first_token_seconds: Seconds | None = None
    continuous_usage: bool | None = None
    allow_engine_fields: tuple[Name, ...] = ()
    default_max_tokens: Positive = 1024
    assume_full_duplex: bool = False
    tokens_per_chunk: Literal["auto"] | Annotated[int, Meta(ge=1, le=MAX_TOKENS_PER_CHUNK)] = "auto"


class Routing(Section, frozen=True):
    policy: Literal["cache-aware", "least-requests", "round-robin"] = "cache-aware"
    fallbacks: Annotated[int, Meta(ge=0, le=10)] = 2
    retry_on: tuple[Annotated[int, Meta(ge=400, le=599)], ...] | None = None  # see `Config.retry_statuses`


class AdmissionSettings(Section, frozen=True):
    max_requests_per_endpoint: Positive | None = None
    max_queued: Count = 1000
    max_queued_bytes: Count = 64 * MIB
    max_wait_seconds: Annotated[float, Meta(ge=0, le=3000)] = 30
    overflow: Literal["send", "reject"] = "send"
    max_lag_seconds: Annotated[float, Meta(ge=0, le=60)] = 0.25
    protect_cache: bool = False
    max_cache_wait_seconds: Annotated[float, Meta(ge=0, le=3000)] = 60


class Metrics(Section, frozen=True):
    max_label_values: Count = 100


class Log(Section, frozen=True):
    level: Annotated[Literal["debug", "info", "warning", "error"], NEEDS_RESTART] = "info"
    requests: bool = True
    text: bool = False


class RecorderSettings(Section, frozen=True):
    per_model: Count = 10
    failures: Count = 100
    max_bytes: Positive = 64 * MIB
    max_body_bytes: Positive = 2 * MIB


class LedgerSettings(Section, frozen=True):
    enabled: Annotated[bool, NEEDS_RESTART] = True
    retention_days: Positive = 400
    unrestored_limits: Literal["refuse", "admit"] = "refuse"


class Batches(Section, frozen=True):
    enabled: Annotated[bool, NEEDS_RESTART] = True
    quota_bytes: Positive = 10 * 1024 * MIB
    max_concurrent_lines: Positive = 1024
    store_responses: bool = False


class Tracing(Section, frozen=True):
    endpoint: str | None = None
    sample_ratio: Annotated[float, Meta(ge=0, le=1)] = 1


class Tls(Section, frozen=True):
    self_signed: bool = False
    cert_file: str | None = None
    key_file: str | None = None

    def __post_init__(self) -> None:
        if (self.cert_file is None) != (self.key_file is None):
            raise ValueError("`certFile` and `keyFile` go together")
        if self.self_signed and self.cert_file:
            raise ValueError("set `selfSigned` or `certFile`, not both")

    @property
    def enabled(self) -> bool:
        return self.self_signed or self.cert_file is not None


class Grpc(Section, frozen=True):
    transport: Literal["grpcio", "nghttp2"] = "grpcio"
    max_connection_age_seconds: Annotated[float, Meta(ge=0, le=86400)] | None = None


class Kubernetes(Section, frozen=True):
    strict_certificates: bool = True


class Drain(Section, frozen=True):
    delay_seconds: Annotated[float, Meta(ge=0)] = 0
    timeout_seconds: Seconds = 900
