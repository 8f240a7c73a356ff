"""Whether a set of endpoints is worth sending to, for a request that has somewhere else to go."""

import math
from collections.abc import Mapping, Sequence

from extproc.fleet.endpoint import Endpoint
from extproc.routing.endpoint_state import EndpointState

MIN_FAILURES = 4  # among them all
ENOUGH_ENDPOINTS = 6  # that fail one after another, to show that the untried rest of a large pool would
FAST_FAILURE_SECONDS = 1
MIN_TRIAL_SECONDS = 1
MAX_TRIAL_SECONDS = 40


def is_available(
    candidates: Sequence[Endpoint], states: Mapping[str, EndpointState], tenant: str, now: float
) -> bool:
    """False while every candidate is asleep, out or failing this tenant's requests.

    Probes and canaries show when most of those have mended. Where only a request can, it is True until
    one has been placed as a trial. The time between trials grows, so a long outage costs few requests.
    """
    streaks = []
    others = []  # not failing, but not working either
    tried_at = -math.inf
    for endpoint in candidates:
        state = states[endpoint.server]
        health = state.health
        health.wanted_at = now
        # One that never listed its models may be out of our reach only, and not of Envoy's.
        if endpoint.asleep or health.is_unresponsive or (health.is_unreachable and endpoint.models):
            continue
        if health.streak and health.streak.concerns(tenant):
            streaks.append(health.streak)
        elif _is_working(state, now):
            return True
        else:
            others.append(health)
        tried_at = max(tried_at, state.last_placed_at)
    if not streaks:
        return bool(others)

    began_at = min(streak.began_at for streak in streaks)
    if sum(streak.failures for streak in streaks) < MIN_FAILURES:
        return True
    if others and len(streaks) < ENOUGH_ENDPOINTS:
        return True
    if any(health.latest_answered >= began_at for health in others):
        return True
    if now - tried_at >= min(MAX_TRIAL_SECONDS, max(MIN_TRIAL_SECONDS, 2 * (tried_at - began_at))):
        return True
    for streak in streaks:
        streak.avoided_at = now
    return False


def _is_working(state: EndpointState, now: float) -> bool:
    """Whether it has requests, besides any so new that they may be about to fail."""
    silence = state.health.silence
    return state.requests > silence.requests or (
        state.requests > 0 and now - silence.since >= FAST_FAILURE_SECONDS
    )
