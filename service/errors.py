"""Errors that only the service raises. Each maps to its own problem `type`, on which clients can branch."""

from crowncount.errors import Conflict, CrowncountError, RetryableError, TooLarge, Unavailable


class DiskFull(Unavailable):
    """The disk that holds the data directory has too little free space for a file."""

    def __init__(self, message: str = "The service's disk is full.", retry_after_s: float = 60) -> None:
        super().__init__(message, retry_after_s)


class BodyTooLarge(TooLarge):
    """A request body is over its route's limit. `size` is its declared length, or the bytes received so far."""

    def __init__(self, size: int, max_bytes: int) -> None:
        super().__init__(f"The body is too large: the limit is {max_bytes:,} bytes.")
        self.size = size


class OverQuota(TooLarge):
    """The request would take a user's stored bytes over `quota_bytes`."""


class NotGranted(CrowncountError):
    """A URL is outside the prefixes that an administrator has granted to the user."""


class NotDone(Conflict, RetryableError):
    """A result was requested while its task is queued or running."""


class StaleRevision(Conflict):
    """A change was based on a revision that is no longer the latest."""
