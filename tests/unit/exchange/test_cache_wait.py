"""What a client sees of `admission.protectCache`."""

from testkit.chat import JSON, KEY, chat
from testkit.stream import OTHER_POD, POD, running
from testkit.tenants import tenant

CONFIG = {
    "pools": [
        {"name": "pool", "endpoints": [], "models": ["llama"]},
        {"name": "spare", "endpoints": [], "models": ["qwen"]},
    ],
    "models": [{"name": "chat", "targets": [{"model": "llama"}], "fallbacks": [{"model": "qwen"}]}],
    "tenants": [tenant("acme", {"tokens": 10**6, "per": "hour"})],
    "admission": {"protectCache": True, "maxWaitSeconds": 5, "maxCacheWaitSeconds": 20},
}


async def send_turn(rig, name, number, model):
    """About 3,000 tokens."""
    messages = [{"role": "user", "content": name + "x" * 16_000}]
    messages += [{"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "y" * 600}] * number
    envoy = rig.open()
    await envoy.request(chat(model, messages=messages), KEY)
    return envoy


async def cold_turn_at_a_full_pod(rig, model):
    rig.set_cache_tokens(POD, 10_000)
    first = await send_turn(rig, "cold", 0, model)
    await first.respond([b'{"error":{"message":"no"}}'], JSON, status=400)  # so the pod has none of it
    for name in ("one", "two"):
        for number in range(2):
            assert (await send_turn(rig, name, number, model)).destination == POD
    cold = await send_turn(rig, "cold", 1, model)
    await rig.advance(19)
    assert len(rig.outcomes) == 1
    assert rig.demand == {"pool": 5, "spare": 0}
    return cold


async def test_after_its_own_wait_a_cold_turn_gets_429_and_is_not_charged():
    async with running(CONFIG) as rig:
        cold = await cold_turn_at_a_full_pod(rig, "llama")
        charged = rig.charged
        await rig.advance(2)
        assert (cold.client.status, cold.client.headers["retry-after"]) == (429, "5")
        assert b"room in its cache" in cold.client.body
        assert rig.charged == charged
        assert rig.outcomes[-1].wait_reason == "cache_room"


async def test_after_its_own_wait_a_cold_turn_goes_to_the_fallback():
    async with running(CONFIG) as rig:
        rig.set_pods({OTHER_POD: ["qwen"]}, "spare")
        cold = await cold_turn_at_a_full_pod(rig, "chat")
        await rig.advance(2)
        assert cold.destination == OTHER_POD
