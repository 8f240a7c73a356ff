"""A ResponseTracker on its own, whose estimates have learned nothing."""

import time

from extproc.config import LiveConfig
from extproc.config.loading import parse_config
from extproc.domain.values import Request
from extproc.exchange.billing import Billing
from extproc.exchange.estimate import Estimate
from extproc.exchange.response_tracker import ResponseTracker
from extproc.fleet.catalog import Catalog
from extproc.fleet.registry import Fleet

_CONFIG = LiveConfig(parse_config(b"{}"))
_BILLING = Billing(_CONFIG, Catalog(_CONFIG, Fleet()), count_tokens=None)
_REQUEST = Request(id="", received_at=0, method="POST", path="", operation="", dialect="", tenant="")


def track_response(api, parsed, status, headers, edits, keep_bytes):
    estimate = Estimate(_BILLING, api, _REQUEST, parsed, history_tokens=0)
    return ResponseTracker(api, parsed, status, headers, edits, keep_bytes, estimate, time.monotonic)
