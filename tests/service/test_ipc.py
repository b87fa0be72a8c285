import asyncio
from itertools import chain
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from crowncount.engines.runtime import EncodedImage, InferenceRequest
from crowncount.errors import Unavailable
from crowncount.service.processes.ipc import IpcChannel
from crowncount.service.processes.shared_memory import SharedArena, map_arena


def transfer_messages(contents, read_size, arena=None):
    writes, received = [], []
    sender, receiver = IpcChannel(None, None, arena), IpcChannel(lambda *message: received.append(message), None)

    async def send_messages():
        sender.connection_made(SimpleNamespace(is_closing=bool, writelines=writes.append))
        for message_id, content in enumerate(contents):
            sender.send_message(message_id, content)
        await asyncio.sleep(0)

    asyncio.run(send_messages())
    assert len(writes) <= 1
    stream = bytearray(b"".join(chain(*writes)))
    while stream:
        buffer = receiver.get_buffer(-1)
        size = min(read_size, len(buffer), len(stream))
        assert size
        buffer[:size] = stream[:size]
        del stream[:size]
        receiver.buffer_updated(size)
    assert [message_id for message_id, _ in received] == list(range(len(contents)))
    return [content for _, content in received]


@given(st.lists(st.integers(0, 300_000) | st.integers(2**20 - 200, 2**21), max_size=6), st.integers(1000, 3_000_000))
def test_messages_arrive_whole_however_the_stream_is_split(sizes, read_size):
    requests = [
        InferenceRequest("m", EncodedImage(b"x" * size, "JPEG", 1, 2), (3, 4), [(5, 6)], 0.5, 7.0, True)
        for size in sizes
    ]
    assert transfer_messages(requests, read_size) == requests


def test_pixels_candidates_and_errors_survive():
    pixels, rows = np.arange(12, dtype=np.uint8).reshape(2, 2, 3), np.arange(12, dtype=np.float32).reshape(6, 2).T
    request, candidates, error = transfer_messages(
        [InferenceRequest("m", pixels, (2, 2), [], 0), [rows, rows[:0]], Unavailable("busy", 7)], read_size=3
    )
    assert request.image.tolist() == pixels.tolist()
    assert [tile_rows.tolist() for tile_rows in candidates] == [rows.tolist(), []]
    assert (str(error), error.retry_after_s) == ("busy", 7)


def test_images_go_through_shared_memory_until_it_is_full():
    pixels = np.arange(48, dtype=np.uint8).reshape(4, 4, 3)[:, ::-1]
    images = [pixels, *(EncodedImage(bytes([value]) * 3000, "JPEG", 1, 2) for value in (1, 2, 3))]
    requests = [InferenceRequest("m", image, (3, 4), [], 0.5) for image in images]
    received = transfer_messages(requests, 1000, SharedArena(8192))
    assert received[0].image.tolist() == pixels.tolist()
    assert received[1:] == requests[1:]
    assert [type(request.image.data) for request in received[1:]] == [memoryview, memoryview, bytes]


@given(st.lists(st.tuples(st.integers(1, 9000), st.none() | st.integers(0, 9)), max_size=30))
def test_stored_bytes_survive_other_allocations_releases_and_trims(operations):
    arena, stored = SharedArena(1 << 16), {}
    memory = map_arena(arena.path)
    for value, (size, release_index) in enumerate(operations, 1):
        if allocation := arena.store_bytes(data := bytes([value]) * size):
            stored[allocation] = data
        if release_index is not None and release_index < len(stored):
            arena.release_range(released := list(stored)[release_index])
            del stored[released]
        arena.trim_memory()
        assert all(memory[allocation.start : allocation.stop] == data for allocation, data in stored.items())
