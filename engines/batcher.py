"""Dynamic batching: the tiles of every request share the runtime's streams.

Requests wait, still encoded, in four queues (small and large images, each interactive or background), so that a small
image never waits behind a large one. Each queue serves its callers round-robin. Decoder threads keep a bounded number
of images decoded ahead.

An idle stream takes one tile from each decoded image in rotation, until its batch is full or no tile is left. There is
no timer: batches grow with the load. An image in wide tiles supplies several tiles in a row, because a change of input
shape costs time, and wide tiles get at most every second batch while other tiles are ready. Background requests run
when nothing else is ready, and also in one batch of every twenty, so that they never starve. Small background
images get two of every three background batches while large ones are ready.

A load is a number of standard tiles. A wide tile counts as several, by its area.
"""

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from crowncount.engines.request_queue import BatcherObserver, DecodeQueue, Outcome, PendingRequest
from crowncount.engines.runtime import Candidates, InferenceRequest, InputTile, Runtime
from crowncount.errors import CrowncountError, Unavailable

_MAX_SMALL_LOAD, _MAX_SMALL_PIXELS = 4, 4_000_000
_MAX_FRAMES_PER_DECODE = 4  # frames that are decoded together finish together, and then none is decoded ahead
_WIDE_QUANTUM = 16  # consecutive tiles from one image: all of a 20 MP frame, but only part of a far larger one
_EXPIRY_CHECK_S = 0.2
_BACKGROUND_INTERVAL = 20


class Batcher:
    def __init__(self, runtime: Runtime, max_queue: int = 1024, observer: BatcherObserver | None = None) -> None:
        self.failure: Exception | None = None
        self._runtime = runtime
        self._max_queue = max_queue
        self._observer = observer or BatcherObserver()
        self._lock = threading.Lock()
        self._tiles_ready = threading.Condition(self._lock)
        frames_per_decode = min(runtime.decode_batch_size, _MAX_FRAMES_PER_DECODE)
        self._small = DecodeQueue(
            self._lock,
            capacity=2 * runtime.stream_count * runtime.max_batch_size,
            decode_batch_size=runtime.decode_batch_size,
        )
        self._large = DecodeQueue(
            self._lock,
            capacity=2 * runtime.decode_thread_count * frames_per_decode + 1,
            decode_batch_size=frames_per_decode,
        )
        self._background = DecodeQueue(self._lock, capacity=self._large.capacity, decode_batch_size=frames_per_decode)
        self._small_background = DecodeQueue(self._lock, self._small.capacity, runtime.decode_batch_size)
        self._queues = self._small, self._large, self._background, self._small_background
        self._ready: deque[PendingRequest] = deque()  # decoded images, in round-robin order
        self._ready_wide: deque[PendingRequest] = deque()
        self._ready_background: deque[PendingRequest] = deque()
        self._ready_small_background: deque[PendingRequest] = deque()
        self._ready_load = 0
        self._batch_count = 0
        self._idle_stream_count = 0
        self._tile_s = 0.0  # a moving average of the time that one tile adds
        self._busy_since: dict[int, float] = {}
        self._closed = False
        self._threads = [
            self._start_thread(self._run_next_batch, stream_index) for stream_index in range(runtime.stream_count)
        ]
        self._threads += [
            self._start_thread(self._decode_next, queue) for queue in self._queues * runtime.decode_thread_count
        ]

    @property
    def pending_load(self) -> int:
        """The load of all unfinished requests."""
        return self._small.load + self._large.load + self._background.load + self._small_background.load

    def get_stall_time_s(self) -> float:
        """Return the age of the oldest unfinished call into the runtime."""
        now = time.monotonic()
        return now - min(self._busy_since.copy().values(), default=now)

    def is_using_model(self, model: str) -> bool:
        with self._lock:
            return any(pending.request.model == model for pending in self._list_pending())

    def enqueue_request(self, request: InferenceRequest, on_complete: Callable[[Outcome], object]) -> PendingRequest:
        """Queue `request`, or raise Unavailable. A request with no deadline is never refused for overload.

        One of the batcher's threads calls `on_complete` with the outcome, unless the request is cancelled first.
        """
        load = request.load
        is_small = load <= _MAX_SMALL_LOAD and request.pixel_count <= _MAX_SMALL_PIXELS
        if request.background and is_small:
            pending = PendingRequest(request, on_complete, load, self._small_background, self._ready_small_background)
        elif request.background:
            pending = PendingRequest(request, on_complete, load, self._background, self._ready_background)
        elif is_small:
            pending = PendingRequest(request, on_complete, load, self._small, self._ready)
        else:
            ready_queue = self._ready_wide if request.tile_size else self._ready
            pending = PendingRequest(request, on_complete, load, self._large, ready_queue)
        with self._lock:
            if self._closed:
                raise self._create_stopped_error()
            if not pending.queue.load:
                request.deadline = None  # the deadline limits queueing, and the queue is empty
            if request.deadline is not None:
                self._check_admission(pending, request.deadline)
            pending.queue.add(pending)
        return pending

    def cancel_request(self, pending: PendingRequest) -> None:
        with self._lock:
            was_pending = self._release_request(pending)
        if was_pending:
            self._observer.record_cancellation()

    def submit_request(self, request: InferenceRequest) -> Future[Candidates]:
        """Queue `request` and return a future of its candidates. Cancelling the future cancels the request."""
        future: Future[Candidates] = Future()

        def resolve_future(outcome: Outcome) -> None:
            with suppress(InvalidStateError):  # cancelled meanwhile
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)

        def cancel_on_done(_: object) -> None:
            if pending := pending_reference():
                self.cancel_request(pending)

        # A strong reference would keep the image alive for as long as the future.
        pending_reference = weakref.ref(self.enqueue_request(request, resolve_future))
        future.add_done_callback(cancel_on_done)
        return future

    def close(self) -> None:
        self._stop_threads()
        for thread in self._threads:
            thread.join()

    def _check_admission(self, pending: PendingRequest, deadline: float) -> None:
        """Raise Unavailable on overload. Only requests that would run earlier count, so callers are isolated."""
        queue = pending.queue
        ahead_count = queue.waiting.count_items_ahead(pending.request.caller)
        wait_s = queue.load * self._tile_s * ahead_count / len(queue.waiting) if ahead_count else 0.0
        if ahead_count >= self._max_queue:
            raise Unavailable(f"The queue is full: {self._max_queue} requests are waiting.", wait_s)
        if pending.queued_at + wait_s > deadline:
            raise Unavailable(f"The deadline cannot be met: about {wait_s:.1f} s of work is queued ahead.", wait_s)

    def _release_request(self, pending: PendingRequest) -> bool:
        """Remove `pending`, with the lock held. Returns False if it was already removed."""
        if pending.released:
            return False
        if pending.frame is not None and (remaining_count := len(pending.request.origins) - pending.next_tile_index):
            pending.ready_queue.remove(pending)
            self._ready_load -= remaining_count * pending.request.tile_load
        pending.released, pending.frame = True, None
        pending.queue.remove(pending)
        return True

    def _complete_requests(self, outcomes: Sequence[tuple[PendingRequest, Outcome]]) -> None:
        with self._lock:
            outcomes = [(pending, outcome) for pending, outcome in outcomes if self._release_request(pending)]
        for pending, outcome in outcomes:
            pending.on_complete(outcome)

    def _decode_next(self, queue: DecodeQueue) -> None:
        with self._lock:
            expired, pending_requests = queue.take_requests()
            if not (expired or pending_requests or self._closed):
                queue.work_available.wait(_EXPIRY_CHECK_S if queue.waiting else None)
        if expired:
            message = "The deadline passed while the request was queued."
            self._complete_requests([(pending, Unavailable(message, queue.load * self._tile_s)) for pending in expired])
        if not pending_requests:
            return
        frames, seconds = self._call_timed(
            self._runtime.decode_images, [pending.request for pending in pending_requests]
        )
        self._observer.record_decode(seconds)
        failures = []
        with self._lock:
            for pending, frame in zip(pending_requests, frames, strict=True):
                if isinstance(frame, CrowncountError):
                    failures.append((pending, frame))
                elif not pending.released:
                    pending.frame = frame
                    pending.join_ready_queue()
                    self._ready_load += pending.load
            self._tiles_ready.notify(self._ready_load)
        if failures:
            self._complete_requests(failures)

    def _run_next_batch(self, stream_index: int) -> None:
        with self._lock:
            self._idle_stream_count += 1
            self._tiles_ready.wait_for(lambda: self._ready_load or self._closed)
            sources, tiles = self._take_batch()
            self._idle_stream_count -= 1
        if not tiles:
            return
        now, request = time.monotonic(), sources[0][0].request
        if not request.background:
            self._observer.record_queue_waits([now - pending.queued_at for pending, index in sources if index == 0])
        results, seconds = self._call_timed(
            self._runtime.run_batch, stream_index, request.model, tiles, request.tile_size
        )
        load = len(tiles) * request.tile_load
        self._observer.record_batch(load, seconds)
        finished = []
        with self._lock:
            self._tile_s += 0.05 * (seconds / load / self._runtime.stream_count - self._tile_s)
            for (pending, index), candidates in zip(sources, results, strict=True):
                pending.candidates[index] = candidates
                if len(pending.candidates) == len(pending.request.origins):
                    finished.append((pending, [pending.candidates[i] for i in range(len(pending.candidates))]))
        self._complete_requests(finished)

    def _take_batch(self) -> tuple[list[tuple[PendingRequest, int]], list[InputTile]]:
        """Take tiles of the next request's model and size, leaving an equal load for each other idle stream."""
        sources: list[tuple[PendingRequest, int]] = []
        tiles: list[InputTile] = []
        if not (ready := self._select_ready_queue()):
            return sources, tiles
        first, skipped = ready[0].request, []
        load = min(self._runtime.max_batch_size, math.ceil(self._ready_load / self._idle_stream_count))
        size = max(load // first.tile_load, 1)
        while ready and len(tiles) < size:
            pending = ready.popleft()
            request = pending.request
            if request.model != first.model or request.tile_size != first.tile_size:
                skipped.append(pending)
                continue
            sources.append((pending, pending.next_tile_index))
            tiles.append(InputTile(pending.frame, *request.origins[pending.next_tile_index], request.confidence))
            pending.next_tile_index += 1
            if pending.next_tile_index < len(request.origins):
                if request.tile_size and pending.next_tile_index % _WIDE_QUANTUM:
                    ready.appendleft(pending)
                else:
                    ready.append(pending)
        ready.extendleft(reversed(skipped))
        self._ready_load -= len(tiles) * first.tile_load
        return sources, tiles

    def _select_ready_queue(self) -> deque[PendingRequest]:
        self._batch_count += 1
        background = self._ready_background or self._ready_small_background
        if self._ready_small_background and self._batch_count % 3:
            background = self._ready_small_background
        if self._batch_count % _BACKGROUND_INTERVAL == 0 and background:
            return background
        if self._batch_count % 2 == 0 and self._ready_wide:
            return self._ready_wide
        return self._ready or self._ready_wide or background

    def _call_timed(self, call: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
        self._busy_since[threading.get_ident()] = time.monotonic()
        result = call(*arguments)
        return result, time.monotonic() - self._busy_since.pop(threading.get_ident())

    def _start_thread(self, step: Callable[[Any], None], argument: object) -> threading.Thread:
        def run_until_closed() -> None:
            try:
                while not self._closed:
                    step(argument)
            except Exception as error:  # after a CUDA error, nothing that the runtime returns can be trusted
                self.failure = self.failure or error
                self._stop_threads()

        thread = threading.Thread(target=run_until_closed, name=f"crowncount{step.__name__}", daemon=True)
        thread.start()
        return thread

    def _stop_threads(self) -> None:
        with self._lock:
            self._closed = True
            pending_requests = self._list_pending()
            for condition in (self._tiles_ready, *(queue.work_available for queue in self._queues)):
                condition.notify_all()
        self._complete_requests([(pending, self._create_stopped_error()) for pending in pending_requests])

    def _list_pending(self) -> list[PendingRequest]:
        return [pending for queue in self._queues for pending in (*queue.waiting, *queue.decoded)]

    def _create_stopped_error(self) -> Unavailable:
        return Unavailable(f"The engine failed: {self.failure}" if self.failure else "The engine has stopped.", 5)
