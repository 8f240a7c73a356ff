"""Whether a set of endpoints is worth sending to, for a request that has somewhere else to go."""

from collections.abc import Mapping, Sequence

from extproc.fleet.endpoint import Endpoint
from extproc.routing.endpoint_state import EndpointState

MIN_FAILURES = 4  # among them all
ENOUGH_ENDPOINTS = 6  # that fail one after another, to show that the untried rest of a large pool would
MIN_TRIAL_SECONDS = 1
MAX_TRIAL_SECONDS = 40


def is_available(
    candidates: Sequence[Endpoint], states: Mapping[str, EndpointState], tenant: str, now: float
) -> bool:
    """False while every candidate is asleep, out or failing this tenant's requests.

    Probes and canaries show when most of those have mended. Where only a request can, it is True until
    one has been placed as a trial. The time between trials grows, so a long outage costs few requests.
    """
    failing = []
    others_answered = None  # the latest, among the idle ones that are not failing
    for endpoint in candidates:
        state = states[endpoint.server]
        health = state.health
        health.wanted_at = now
        # One that never listed its models may be out of our reach only, and not of Envoy's.
        if endpoint.asleep or health.is_unresponsive or (health.is_unreachable and endpoint.models):
            continue
        if health.streak and health.streak.concerns(tenant):
            failing.append((state, health.streak))
        elif state.requests:
            return True
        elif others_answered is None or health.latest_answered > others_answered:
            others_answered = health.latest_answered
    beginnings = [streak.began_at for _, streak in failing]
    if others_answered is not None and (
        len(failing) < ENOUGH_ENDPOINTS or others_answered >= min(beginnings)
    ):
        return True
    if not failing:
        return False
    if sum(streak.failures for _, streak in failing) < MIN_FAILURES:
        return True
    tried_at = max(state.last_placed_at for state, _ in failing)
    pause = min(MAX_TRIAL_SECONDS, max(MIN_TRIAL_SECONDS, 2 * (tried_at - min(beginnings))))
    if now - tried_at >= pause:
        return True
    for _, streak in failing:
        streak.avoided_at = now
    return False
