"""Checks of the pools that split prefill from decode."""

from collections.abc import Iterator

from extproc.doctor.attachment import RouteBinding
from extproc.doctor.findings import Finding, problem, warning
from extproc.doctor.objects import Installation, Json, is_ready, labels_of, title
from extproc.doctor.policies import retried_statuses, retry_fix
from extproc.doctor.pools import words_of
from extproc.envoy.requirements import EnvoyRequirements
from extproc.fleet.pods import is_helper, role_of

# Without its flag, an engine has no way to send or take a cache.
TRANSFER_FLAGS = {"vLLM": "--kv-transfer-config", "SGLang": "--disaggregation-mode"}


def check_prefillers(installation: Installation) -> Iterator[Finding]:
    for pool, dedicated in installation.prefillers.items():
        subject = f"pool {pool.name}"
        decoders = installation.pods.get(pool, [])
        prefillers = [*dedicated, *(pod for pod in decoders if role_of(labels_of(pod)) == "both")]
        is_listed = pool.prefill and pool.prefill.endpoints
        if any(map(is_ready, decoders)) and not (is_listed or any(map(is_ready, prefillers))):
            text = "It has no ready prefiller. vLLM's decoders then read all prompts, and SGLang's fail."
            fix = "Compare `prefill.selector` and llm-d.ai/role with `kubectl get pods --show-labels`."
            yield problem(subject, text, fix)
        if not installation.config.may_use_handles and any(map(_takes_handles, decoders)):
            text = "Its vLLM requests are never split, since Envoy's retries could resend a spent handle."
            yield problem(subject, text, "Add `prefill: {}` to the pool.")
        for engine, flag in TRANSFER_FLAGS.items():
            if pod := next((each for each in (*dedicated, *decoders) if _lacks(each, engine, flag)), None):
                text = f"{title(pod)} cannot hand a cache over, so every split prompt is read twice or fails."
                yield problem(subject, text, f"Add {flag} to {engine}'s arguments.")


def check_retries(binding: RouteBinding, installation: Installation) -> Iterator[Finding]:
    """Checks that Envoy does not send a handle on after one decoder has turned it away."""
    binding.require("BackendTrafficPolicy")
    config = installation.config
    decoders = (pod for pool in installation.prefillers for pod in installation.pods.get(pool, []))
    if config.may_use_handles and retried_statuses(binding) and any(map(_takes_handles, decoders)):
        text = "Its retries can resend a spent handle, and the decoder then caches another request's blocks."
        subject = binding.subject("BackendTrafficPolicy")
        if config.retry_statuses:
            yield warning(subject, text, "Remove routing.retryOn.")
        else:
            yield problem(subject, text, retry_fix(EnvoyRequirements.from_config(config).pools))


def _takes_handles(pod: Json) -> bool:
    """Whether it is a vLLM that gets its handles from us."""
    containers = (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"])
    return bool(words_of(pod, "vLLM")) and not any(is_helper(each["image"]) for each in containers)


def _lacks(pod: Json, engine: str, flag: str) -> bool:
    """False where the flags may be in a file of the engine's own."""
    words = {word.replace("_", "-").partition(".")[0] for word in words_of(pod, engine)}
    return bool(words) and words.isdisjoint((flag, "--config"))
