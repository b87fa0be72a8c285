import gc
import threading
import time
import weakref
from contextlib import closing
from dataclasses import replace
from queue import Queue

import numpy as np
import pytest

from crowncount.engines.batcher import Batcher
from crowncount.engines.runtime import InferenceRequest
from crowncount.errors import BadImage, Unavailable
from tests.support.server import wait_until


class SteppedRuntime:
    """Runs a batch only when told to. An image's one pixel is its name, and 0 is a damaged image."""

    stream_count, max_batch_size, decode_thread_count, decode_batch_size = 1, 4, 1, 4

    def __init__(self):
        self.batches, self.run_permits, self.decoded, self.error = Queue(), threading.Semaphore(0), [], None

    def decode_images(self, requests):
        names = [int(work.image.flat[0]) for work in requests]
        self.decoded += names
        return [name or BadImage("damaged") for name in names]

    def run_batch(self, stream_index, model, tiles, size):
        self.batches.put([tile.frame for tile in tiles])
        self.run_permits.acquire()
        if self.error:
            raise self.error
        return [(model, tile.frame, tile.left) for tile in tiles]

    def run_next_batch(self):
        self.run_permits.release()
        return self.batches.get(timeout=30)


def make_request(name, tiles=1, model="m", deadline=None, tile=None):
    origins = [(left, 0) for left in range(tiles)]
    return InferenceRequest(model, np.full((1, 1, 3), name), (1, 1), origins, 0.5, deadline, tile_size=tile)


@pytest.fixture
def runtime():
    return SteppedRuntime()


@pytest.fixture
def busy_batcher(runtime):
    """A batcher whose only stream is busy."""
    batcher = Batcher(runtime, max_queue=3)
    batcher.submit_request(make_request(99))
    assert runtime.batches.get(timeout=30) == [99]
    yield batcher
    runtime.run_permits.release(1000)
    batcher.close()


def submit_and_await_decoding(batcher, *requests):
    futures = []
    for request in requests:
        ready = batcher._ready_load
        futures.append(batcher.submit_request(request))
        wait_until(lambda ready=ready: batcher._ready_load > ready)
    return futures


def test_requests_queued_while_the_stream_is_busy_form_one_batch(busy_batcher, runtime):
    futures = submit_and_await_decoding(busy_batcher, make_request(1), make_request(2), make_request(3))
    assert runtime.run_next_batch() == [1, 2, 3]
    runtime.run_permits.release()
    assert [future.result(30) for future in futures] == [[("m", name, 0)] for name in (1, 2, 3)]


def test_a_small_image_does_not_wait_for_all_of_a_large_one(busy_batcher, runtime):
    large, small = submit_and_await_decoding(busy_batcher, make_request(1, tiles=40), make_request(2))
    assert runtime.run_next_batch() == [1, 2, 1, 1]
    runtime.run_permits.release(100)
    assert small.result(30) == [("m", 2, 0)]
    assert large.result(30) == [("m", 1, left) for left in range(40)]


def test_wide_tiles_fill_a_batch_by_area_and_alternate_with_small_images(busy_batcher, runtime):
    frames = [make_request(name, tiles=9, tile=(1472, 1472)) for name in (1, 2, 3)]  # the oldest is finished first
    submit_and_await_decoding(busy_batcher, *frames, *(make_request(4) for _ in range(5)))
    assert [runtime.run_next_batch() for _ in range(6)] == [[1], [4, 4, 4, 4], [1], [4], [1], [1]]
    assert [runtime.run_next_batch() for _ in range(7)] == [[1]] * 5 + [[2]] * 2


def test_a_small_image_in_one_wide_tile_does_not_wait_for_frames(busy_batcher, runtime):
    submit_and_await_decoding(
        busy_batcher, make_request(1, tiles=12, tile=(1472, 1472)), make_request(2, tile=(800, 800))
    )
    assert [2] in [runtime.run_next_batch(), runtime.run_next_batch()]


def test_a_huge_photo_yields_to_a_frame(busy_batcher, runtime):
    submit_and_await_decoding(
        busy_batcher, make_request(1, tiles=300, tile=(1472, 1472)), make_request(2, tiles=12, tile=(1472, 1472))
    )
    assert [runtime.run_next_batch() for _ in range(29)] == [[1]] * 16 + [[2]] * 12 + [[1]]


def test_a_batch_holds_tiles_of_one_size(busy_batcher, runtime):
    submit_and_await_decoding(
        busy_batcher,
        make_request(1, tile=(704, 704)),
        make_request(2, tile=(736, 704)),
        make_request(3, tile=(704, 704)),
    )
    assert [runtime.run_next_batch(), runtime.run_next_batch()] == [[1, 3], [2]]


def test_frames_are_decoded_in_groups_of_at_most_four(runtime):
    runtime.decode_batch_size, release_event, sizes, decode_images = 32, threading.Event(), [], runtime.decode_images

    def decode_when_released(requests):
        sizes.append(len(requests))
        release_event.wait(30)
        return decode_images(requests)

    runtime.decode_images = decode_when_released
    runtime.run_permits.release(1000)
    with closing(Batcher(runtime)) as batcher:
        futures = [batcher.submit_request(make_request(1, tiles=5)) for _ in range(12)]
        release_event.set()
        assert all(future.result(30) for future in futures)
    assert max(sizes) == 4


def test_background_requests_yield_but_never_starve(busy_batcher, runtime):
    busy_batcher.submit_request(replace(make_request(1, tiles=400), background=True))
    wait_until(lambda: busy_batcher._ready_background)
    submit_and_await_decoding(busy_batcher, make_request(2, tiles=160))
    assert [runtime.run_next_batch()[0] for _ in range(20)].count(1) == 1


def test_small_background_image_does_not_wait_behind_a_backlog_of_large_ones(busy_batcher, runtime):
    for _ in range(30):  # more than can be decoded ahead
        busy_batcher.submit_request(replace(make_request(1, tiles=40), background=True))
    busy_batcher.submit_request(replace(make_request(2), background=True))
    wait_until(lambda: busy_batcher._ready_background and busy_batcher._ready_small_background)
    assert [2] in [runtime.run_next_batch() for _ in range(2)]


def test_a_batch_holds_one_model(busy_batcher, runtime):
    submit_and_await_decoding(
        busy_batcher, make_request(1, model="a"), make_request(2, model="b"), make_request(3, model="a")
    )
    assert [runtime.run_next_batch(), runtime.run_next_batch()] == [[1, 3], [2]]


def test_a_cancelled_request_is_dropped(busy_batcher, runtime):
    abandoned, _ = submit_and_await_decoding(busy_batcher, make_request(1, tiles=40), make_request(2))
    abandoned.cancel()
    assert runtime.run_next_batch() == [2]
    runtime.run_permits.release()
    wait_until(lambda: busy_batcher.pending_load == 0)


def test_a_finished_image_is_freed_without_a_garbage_collection(busy_batcher, runtime):
    gc.disable()
    try:
        image = weakref.ref((sent := make_request(1)).image)
        future = busy_batcher.submit_request(sent)
        del sent
        runtime.run_permits.release(2)
        assert future.result(30)
        wait_until(lambda: image() is None, timeout_s=20)
    finally:
        gc.enable()


def test_a_damaged_image_fails_alone(busy_batcher, runtime):
    bad, good = busy_batcher.submit_request(make_request(0)), busy_batcher.submit_request(make_request(1))
    runtime.run_permits.release(2)
    assert isinstance(bad.exception(30), BadImage)
    assert good.result(30) == [("m", 1, 0)]


def test_only_a_few_images_are_decoded_ahead_and_the_queue_is_bounded(busy_batcher, runtime):
    distant_deadline = time.monotonic() + 1000
    submit_and_await_decoding(busy_batcher, *(make_request(name) for name in range(1, 8)))
    for name in range(8, 11):
        busy_batcher.submit_request(make_request(name, deadline=distant_deadline))
    with pytest.raises(Unavailable, match="queue is full"):
        busy_batcher.submit_request(make_request(11, deadline=distant_deadline))
    assert runtime.decoded == [99, *range(1, 8)]


def test_a_request_that_is_still_queued_at_its_deadline_is_refused_even_if_the_stream_is_stuck(busy_batcher):
    submit_and_await_decoding(busy_batcher, *(make_request(name) for name in range(1, 8)))
    late = busy_batcher.submit_request(make_request(8, deadline=time.monotonic() + 0.05))
    assert "deadline passed" in str(late.exception(30))


def test_a_request_that_cannot_meet_its_deadline_is_refused_at_once(busy_batcher):
    submit_and_await_decoding(busy_batcher, *(make_request(name) for name in range(1, 8)))
    busy_batcher.submit_request(make_request(8))
    busy_batcher._tile_s = 100.0
    with pytest.raises(Unavailable, match="cannot be met") as refusal:
        busy_batcher.submit_request(make_request(9, deadline=time.monotonic() + 100))
    assert refusal.value.retry_after_s == 900


def test_a_frame_that_was_slow_to_arrive_is_not_refused_by_an_empty_queue(busy_batcher, runtime):
    frame = busy_batcher.submit_request(make_request(1, tiles=5, deadline=time.monotonic() - 1))
    runtime.run_permits.release(100)
    assert len(frame.result(30)) == 5


def test_a_runtime_error_fails_everything_in_flight_and_after(busy_batcher, runtime):
    futures = submit_and_await_decoding(busy_batcher, make_request(1), make_request(2, tiles=9))
    runtime.error = RuntimeError("illegal memory access")
    runtime.run_permits.release()
    assert all(isinstance(future.exception(30), Unavailable) for future in futures)
    with pytest.raises(Unavailable, match="illegal memory access"):
        busy_batcher.submit_request(make_request(3))


def test_a_caller_without_backlog_precedes_the_decoded_requests_of_one_with_a_backlog(busy_batcher, runtime):
    submit_and_await_decoding(busy_batcher, *(replace(make_request(1), caller="heavy") for _ in range(7)))
    for caller, name in ("light", 3), *[("heavy", 2)] * 3:
        busy_batcher.submit_request(replace(make_request(name), caller=caller))
    assert runtime.run_next_batch() == [1, 1, 1, 1]
    wait_until(lambda: busy_batcher._ready_load == 4)
    assert runtime.run_next_batch()[0] == 3


def test_one_callers_backlog_neither_refuses_nor_precedes_another_caller(busy_batcher, runtime):
    def make_caller_request(caller, name):
        return replace(make_request(name, deadline=time.monotonic() + 100), caller=caller)

    submit_and_await_decoding(
        busy_batcher, *(make_caller_request("heavy", 1) for _ in range(7))
    )  # fills the decoded capacity
    for _ in range(3):
        busy_batcher.submit_request(make_caller_request("heavy", 2))
    with pytest.raises(Unavailable, match="queue is full"):
        busy_batcher.submit_request(make_caller_request("heavy", 2))
    light_request = busy_batcher.submit_request(make_caller_request("light", 3))
    runtime.run_permits.release(100)
    assert light_request.result(30) == [("m", 3, 0)]
    assert runtime.decoded.index(3) == 1 + 7 + 1
