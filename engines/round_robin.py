"""A queue that serves callers round-robin, so that a caller with many items delays only their own."""

from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import TypeVar

T = TypeVar("T")


class RoundRobinQueue[T]:
    def __init__(self) -> None:
        self._queues: dict[str, dict[T, None]] = {}  # callers in service order, each with items in arrival order
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[T]:
        """Yield each caller's first item, then each caller's second, and so on."""
        rounds = zip_longest(*self._queues.values())
        return (item for item in chain.from_iterable(rounds) if item is not None)

    def has_caller(self, caller: str) -> bool:
        return caller in self._queues

    def add(self, caller: str, item: T) -> None:
        self._queues.setdefault(caller, {})[item] = None
        self._count += 1

    def discard(self, caller: str, item: T) -> None:
        """Remove `item` if it is present, and move `caller` to the end of the service order."""
        if item in self._queues.get(caller, ()):
            queue = self._queues.pop(caller)
            del queue[item]
            self._count -= 1
            if queue:
                self._queues[caller] = queue

    def count_items_ahead(self, caller: str) -> int:
        """Return the number of items that would be served before a new one from `caller`."""
        rounds = len(self._queues.get(caller, ())) + 1
        return sum(min(len(queue), rounds) for queue in self._queues.values())
