"""The batcher's state for each request, and the queues in which requests wait to be decoded."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from crowncount.engines.round_robin import RoundRobinQueue
from crowncount.engines.runtime import Candidates, InferenceRequest

Outcome = Candidates | Exception
_MAX_DECODED_PIXELS = 340_000_000  # a gigabyte of decoded frames, for each queue


class BatcherObserver:
    """Receives the batcher's events. This base class ignores them."""

    def record_decode(self, seconds: float) -> None:
        """Record that decoding a group of images took `seconds`."""

    def record_queue_waits(self, waits_s: list[float]) -> None:
        """Record how long each request waited until its first tile ran."""

    def record_batch(self, tiles: int, seconds: float) -> None:
        """Record that a batch with a load of `tiles` took `seconds`."""

    def record_cancellation(self) -> None:
        """Record that a client cancelled a request."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class PendingRequest:
    request: InferenceRequest
    on_complete: Callable[[Outcome], object]
    load: int
    queue: DecodeQueue
    ready_queue: deque[PendingRequest]  # which it joins once it is decoded
    queued_at: float = field(default_factory=time.monotonic)
    frame: Any = None
    next_tile_index: int = 0
    candidates: dict[int, np.ndarray] = field(default_factory=dict)
    released: bool = False  # it has completed or been cancelled

    def join_ready_queue(self) -> None:
        """Join `ready_queue`: at the front if its head's caller has a backlog and this one has none, else last."""
        backlog = self.queue.waiting
        if (
            self.ready_queue
            and not backlog.has_caller(self.request.caller)
            and backlog.has_caller(self.ready_queue[0].request.caller)
        ):
            self.ready_queue.appendleft(self)
        else:
            self.ready_queue.append(self)


class DecodeQueue:
    """Queues requests while the decoded images are at `capacity` or `_MAX_DECODED_PIXELS`. Hold `lock` to call it."""

    def __init__(self, lock: threading.Lock, capacity: int, decode_batch_size: int) -> None:
        self.capacity = capacity  # for decoded images
        self.work_available = threading.Condition(lock)  # its decoder threads wait on this
        self.waiting: RoundRobinQueue[PendingRequest] = RoundRobinQueue()
        self.decoded: dict[PendingRequest, int] = {}  # with the pixels of each
        self.load = 0
        self._decode_batch_size = decode_batch_size
        self._decoded_pixels = 0

    def add(self, pending: PendingRequest) -> None:
        self.waiting.add(pending.request.caller, pending)
        self.load += pending.load
        if len(self.waiting) == 1:  # otherwise a decoder thread is already awake, or the queue is at capacity
            self.work_available.notify()

    def remove(self, pending: PendingRequest) -> None:
        self.load -= pending.load
        if pending in self.decoded:
            self._decoded_pixels -= self.decoded.pop(pending)
        else:
            self.waiting.discard(pending.request.caller, pending)
        if self.waiting:
            self.work_available.notify()

    def take_requests(self) -> tuple[list[PendingRequest], list[PendingRequest]]:
        """Remove and return the expired requests at the head of the queue, and those to decode next."""
        now = time.monotonic()
        expired: list[PendingRequest] = []
        selected: list[PendingRequest] = []
        for pending in self.waiting:
            if pending.request.deadline is not None and pending.request.deadline < now:
                expired.append(pending)
                continue
            pixels = pending.request.pixel_count
            is_full = len(self.decoded) >= self.capacity or self._decoded_pixels + pixels > _MAX_DECODED_PIXELS
            if len(selected) == self._decode_batch_size or (self.decoded and is_full):
                break
            selected.append(pending)
            self.decoded[pending] = pixels
            self._decoded_pixels += pixels
        for pending in expired + selected:
            self.waiting.discard(pending.request.caller, pending)
        if selected and self.waiting:
            self.work_available.notify()
        return expired, selected
