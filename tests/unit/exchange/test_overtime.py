"""What llama.cpp goes on generating after a hang-up is billed, and to nobody else."""

import pytest

from testkit.chat import KEY, chat
from testkit.stream import POD, running
from testkit.tenants import signed, tenant

SPEED = 100
TENANTS = {"tenants": [tenant("acme", {"tokens": 10**6, "per": "day"}), tenant("other")]}


async def send(rig, key=KEY, **fields):
    envoy = rig.open()
    await envoy.request(chat(**fields), key)
    return envoy


async def work(rig, seconds, requests, waiting=0):
    for _ in range(int(seconds * 4)):
        await rig.advance(0.25)
        rig.read_load(POD, running=requests, waiting=waiting)
        rig.read_steps(POD, SPEED / 4 if requests else 0, is_step_a_token=True)


def seconds_billed(rig):
    return [outcome.usage.output / SPEED for outcome in rig.outcomes]


@pytest.mark.parametrize(("fields", "seconds"), [({}, 12), ({"max_tokens": 500}, 5)])
async def test_a_request_that_runs_on_is_billed_until_it_is_gone(fields, seconds):
    async with running(TENANTS, engine="llama.cpp") as rig:
        envoy = await send(rig, **fields)
        await work(rig, 2, 1)
        await envoy.hang_up()
        await work(rig, 10, 1)
        assert rig.outcomes == []
        await work(rig, 1, 0)
        assert seconds_billed(rig) == [pytest.approx(seconds, abs=0.1)]
        assert rig.charged == {"tokens": rig.only_outcome().usage.total}


@pytest.mark.parametrize(("choices", "strangers"), [(1, 0), (3, 0), (1, 2)])
async def test_a_request_that_has_stopped_pays_for_no_others_work(choices, strangers):
    async with running(TENANTS, engine="llama.cpp") as rig:
        await work(rig, 1, strangers)
        envoy = await send(rig)
        await work(rig, 2, 1 + strangers)
        await envoy.hang_up()
        await send(rig, signed("other"), n=choices)
        await work(rig, 10, choices + strangers)
        assert seconds_billed(rig) == [pytest.approx(3, abs=0.1)]


@pytest.mark.parametrize(("second_payer", "seconds"), [("acme", [5, 14]), ("other", [5, 5])])
async def test_one_of_two_that_runs_on_is_billed_only_if_both_are_one_tenants(second_payer, seconds):
    async with running(TENANTS, engine="llama.cpp") as rig:
        clients = [await send(rig), await send(rig, signed(second_payer))]
        await work(rig, 2, 2)
        for envoy in clients:
            await envoy.hang_up()
        await work(rig, 2, 2)
        await work(rig, 10, 1)
        await work(rig, 1, 0)
        assert seconds_billed(rig) == pytest.approx(seconds, abs=0.1)


async def test_a_request_that_is_dropped_from_the_queue_pays_for_no_output():
    async with running(TENANTS, engine="llama.cpp") as rig:
        await work(rig, 1, 0)
        await send(rig, signed("other"))
        envoy = await send(rig)
        await work(rig, 2, 1, waiting=1)
        await envoy.hang_up()
        await work(rig, 2, 1, waiting=1)
        await work(rig, 6, 1)
        assert seconds_billed(rig) == [0]


@pytest.mark.parametrize(("engine", "fields"), [("vllm", {}), ("llama.cpp", {"stream": True})])
async def test_a_hang_up_that_the_engine_sees_is_billed_at_once(engine, fields):
    async with running(TENANTS, engine=engine) as rig:
        envoy = await send(rig, **fields)
        await work(rig, 2, 1)
        await envoy.hang_up()
        assert rig.only_outcome().result == "aborted"


@pytest.mark.parametrize(("engine", "is_probed_often"), [("vllm", True), ("llama.cpp", False)])
async def test_probes_leave_llama_cpp_the_quiet_in_which_it_sees_a_hang_up(engine, is_probed_often):
    async with running(TENANTS, engine=engine) as rig:
        await work(rig, 1, 2)
        assert rig.is_probed_often(POD) == is_probed_often
