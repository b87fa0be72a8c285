"""Admission control: how much of an HTTP process one caller can occupy.

A photo goes straight to the engine's round-robin queue. Rasters, plots and heights are first parsed in this process's
threads, so those requests need a read slot, and wait for it in the same kind of queue. Request bodies share one memory
budget across all processes. Both limits admit a caller that holds almost nothing, so that one caller's flood cannot
lock out the others.

A rejection by the engine costs a round trip, and new connections wait behind that work. So for `_SHED_S` after a
rejection, a caller with many pending requests is rejected here instead.
"""

import asyncio
import time
from dataclasses import dataclass
from typing import Self

from crowncount.engines.hardware import count_usable_cores
from crowncount.engines.round_robin import RoundRobinQueue
from crowncount.errors import Unavailable
from crowncount.service.caller import CALLER
from crowncount.service.http.buffer_counter import BufferCounter
from crowncount.service.processes.topology import Topology
from crowncount.survey.imagery.opening import is_windowed

_MIN_SLOTS, _SLOTS_PER_CORE = 8, 4  # enough to keep the engine busy
_FLOOD_REQUEST_COUNT, _SHED_S = 64, 0.25
_LIGHT_CALLER_BYTES, _RESERVE_BYTES = 16 << 20, 64 << 20


@dataclass(slots=True)
class _CallerUsage:
    open_count: int = 0  # requests in any stage
    pending_count: int = 0  # requests whose body has been read
    waiting_count: int = 0  # requests that wait for a read slot
    slot_count: int = 0
    buffered_bytes: int = 0
    shed_until: float = 0


class AdmissionController:
    """The limits of one HTTP process, and each caller's current usage."""

    def __init__(self, topology: Topology) -> None:
        settings, process_count = topology.settings, topology.http_process_count
        self.free_slots = max(_MIN_SLOTS, _SLOTS_PER_CORE * count_usable_cores() // process_count)
        self.buffer_counter = BufferCounter(topology.run_directory, process_count)
        self.max_buffered_bytes = settings.max_buffered_bytes
        self.max_body_bytes = min(settings.max_body_bytes, settings.max_buffered_bytes)
        # The end of the budget is reserved for callers that hold little, as far as the largest body leaves any.
        self.unreserved_bytes = max(settings.max_buffered_bytes - _RESERVE_BYTES, self.max_body_bytes)
        self.max_waiting, self.deadline_s = settings.max_queue // process_count, settings.deadline_s
        self.usage_by_caller: dict[str, _CallerUsage] = {}
        self.slot_queue: RoundRobinQueue[RequestLease] = RoundRobinQueue()


class RequestLease:
    """A context manager for the memory and the read slot that one request holds."""

    def __init__(self, controller: AdmissionController) -> None:
        self._controller, self._caller = controller, CALLER.get()
        self._buffered_bytes, self._is_pending, self._has_slot = 0, False, False

    def __enter__(self) -> Self:
        usage_by_caller = self._controller.usage_by_caller
        self._usage = usage_by_caller[self._caller] = usage_by_caller.get(self._caller) or _CallerUsage()
        self._usage.open_count += 1
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        controller, usage = self._controller, self._usage
        controller.buffer_counter.add_bytes(-self._buffered_bytes)
        usage.buffered_bytes -= self._buffered_bytes
        if self._is_pending:
            usage.pending_count -= 1
            if isinstance(error, Unavailable):
                usage.shed_until = time.monotonic() + _SHED_S
        if self._has_slot:
            self._release_slot()
        usage.open_count -= 1
        if not usage.open_count:
            del controller.usage_by_caller[self._caller]

    def reserve_bytes(self, size: int) -> None:
        """Account for a chunk of the body as it arrives, so that a slow sender holds only what it has sent."""
        controller, is_light = self._controller, self._usage.buffered_bytes < _LIGHT_CALLER_BYTES
        controller.buffer_counter.add_bytes(size)
        self._usage.buffered_bytes += size
        self._buffered_bytes += size
        limit = controller.max_buffered_bytes if is_light else controller.unreserved_bytes
        if controller.buffer_counter.total_bytes > limit:
            raise Unavailable("The memory for request bodies is full (CROWNCOUNT_MAX_BUFFERED_BYTES).")

    async def acquire_slot(self, image: bytes, *other_files: bytes | None) -> None:
        """Wait until these files may be parsed. Raises Unavailable if the queue is full or the deadline passes."""
        controller, usage = self._controller, self._usage
        needs_slot = is_windowed(image) or any(other_files)
        must_wait = needs_slot and not self._can_take_slot()
        is_shed = usage.pending_count >= _FLOOD_REQUEST_COUNT and time.monotonic() < usage.shed_until
        if is_shed or (must_wait and usage.waiting_count >= controller.max_waiting):
            raise Unavailable("The queue is full: too many of your requests are waiting.", controller.deadline_s)
        usage.pending_count += 1
        self._is_pending = True
        if must_wait:
            await self._wait_for_slot()
        elif needs_slot:
            self._take_slot()

    async def _wait_for_slot(self) -> None:
        controller = self._controller
        self._slot_granted = asyncio.Event()
        controller.slot_queue.add(self._caller, self)
        self._usage.waiting_count += 1
        try:
            await asyncio.wait_for(self._slot_granted.wait(), controller.deadline_s)
        except TimeoutError:
            raise Unavailable("The deadline passed while the request was queued.", controller.deadline_s) from None
        finally:
            self._usage.waiting_count -= 1
            controller.slot_queue.discard(self._caller, self)

    def _can_take_slot(self) -> bool:
        return self._controller.free_slots > 0 or not self._usage.slot_count

    def _take_slot(self) -> None:
        self._controller.free_slots -= 1
        self._usage.slot_count += 1
        self._has_slot = True

    def _release_slot(self) -> None:
        """Free this request's slot, and grant one to the first eligible request in round-robin order."""
        queue = self._controller.slot_queue
        self._controller.free_slots += 1
        self._usage.slot_count -= 1
        if waiter := next((lease for lease in queue if lease._can_take_slot()), None):
            queue.discard(waiter._caller, waiter)
            waiter._take_slot()
            waiter._slot_granted.set()
