"""One caller cannot exhaust the resources of an HTTP process."""

import asyncio
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from starlette.requests import Request

from crowncount.errors import Unavailable
from crowncount.service.caller import CALLER
from crowncount.service.http.admission import AdmissionController, RequestLease
from crowncount.service.http.bodies import read_fields
from crowncount.service.processes.topology import Topology
from crowncount.service.settings import Settings

TIFF, JPEG = b"II*\0", b"\xff\xd8\xff"


@pytest.fixture
def create_controller(tmp_path):
    return lambda **settings: AdmissionController(Topology(Settings(workers=1000, **settings), (), (), tmp_path))


def open_lease(stack, controller, caller):
    CALLER.set(caller)
    return stack.enter_context(RequestLease(controller))


@pytest.mark.parametrize(("max_queue", "reason"), [(1, "queue is full"), (5000, "deadline")])
def test_caller_that_fills_the_read_slots_blocks_only_its_own_rasters(create_controller, max_queue, reason):
    controller = create_controller(max_queue=max_queue, deadline_s=0.01)

    async def send_flood():
        with ExitStack() as stack:
            for _ in range(8):
                await open_lease(stack, controller, "flood").acquire_slot(TIFF)
            for files in [TIFF], [JPEG, b"plots"]:
                with pytest.raises(Unavailable, match=reason):
                    await open_lease(stack, controller, "flood").acquire_slot(*files)
            await open_lease(stack, controller, "flood").acquire_slot(JPEG, None)
            await open_lease(stack, controller, "modest").acquire_slot(TIFF)

    asyncio.run(send_flood())
    assert not controller.usage_by_caller and not controller.slot_queue and controller.free_slots == 8


def test_freed_read_slots_are_granted_round_robin(create_controller):
    controller, started_callers = create_controller(max_queue=100_000), []

    async def send_raster(caller):
        with ExitStack() as stack:
            await open_lease(stack, controller, caller).acquire_slot(TIFF)
            started_callers.append(caller)
            await asyncio.sleep(0)

    async def send_flood():
        await asyncio.gather(*map(send_raster, ["flood"] * 40 + ["modest"] * 4))

    asyncio.run(send_flood())
    assert started_callers[:16].count("modest") == 4 and len(started_callers) == 44


@pytest.mark.parametrize(("pending_count", "is_shed"), [(10, False), (100, True)])
def test_flood_is_shed_after_the_engine_rejects_it(create_controller, pending_count, is_shed, monkeypatch):
    controller, clock = create_controller(), SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr("crowncount.service.http.admission.time", clock)

    async def reaches_engine(caller):
        with pytest.raises(Unavailable) as raised, ExitStack() as stack:
            await open_lease(stack, controller, caller).acquire_slot(JPEG)
            raise Unavailable("by the engine")
        return str(raised.value) == "by the engine"

    async def send_flood():
        with ExitStack() as stack:
            for _ in range(pending_count):
                await open_lease(stack, controller, "flood").acquire_slot(JPEG)
            reached = [await reaches_engine(caller) for caller in ("flood", "flood", "modest")]
            assert reached == [True, not is_shed, True]
            clock.monotonic = lambda: 1
            assert await reaches_engine("flood")

    asyncio.run(send_flood())


def read_body(lease, size):
    async def receive_body():
        return {"type": "http.request", "body": bytes(size)}

    return asyncio.run(read_fields(Request({"type": "http", "headers": []}, receive_body), lease, size, 60))


def test_caller_that_fills_the_body_memory_does_not_block_others(create_controller):
    controller = create_controller(max_body_bytes=20 << 20, max_buffered_bytes=30 << 20)
    with ExitStack() as stack:
        read_body(open_lease(stack, controller, "flood"), 20 << 20)
        with pytest.raises(Unavailable, match="memory"):
            read_body(open_lease(stack, controller, "flood"), 100)
        assert len(read_body(open_lease(stack, controller, "modest"), 100)["file"]) == 100


def test_body_memory_limit_is_shared_by_all_processes(create_controller):
    controllers = [create_controller(max_body_bytes=400, max_buffered_bytes=1000) for _ in range(3)]
    with ExitStack() as stack:
        for controller in controllers[:2]:
            read_body(open_lease(stack, controller, "a"), 400)
        with pytest.raises(Unavailable, match="memory"):
            read_body(open_lease(stack, controllers[2], "b"), 400)
    assert controllers[2].buffer_counter.total_bytes == 0
