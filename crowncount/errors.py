"""Errors that a user can act on. Any other exception is a bug."""


class CrowncountError(Exception):
    """The message names the cause and any remedy. `parameter` names the offending option, if there is one."""

    def __init__(self, message: str, *, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


class BadInput(CrowncountError):
    """An option or a file that cannot be used as given."""


class BadImage(BadInput):
    """An image that is empty, cut short or damaged."""


class UnsupportedFormat(BadInput):
    """A file of a kind that crowncount does not read."""


class TooLarge(BadInput):
    """An input beyond a limit on bytes, pixels or tiles."""


class TooLargeForMemory(TooLarge):
    """A raster that is too large to be passed as bytes, but that could be read by windows from a file."""


class BadModel(BadInput):
    """A file that is not a detector that crowncount can run."""


class EngineError(CrowncountError):
    """A runtime that cannot be loaded, built or trusted."""


class NotFound(CrowncountError):
    """A requested resource that does not exist, or belongs to another user."""


class Conflict(CrowncountError):
    """A change that conflicts with the current state."""


class RetryableError(CrowncountError):
    """A temporary failure: the request can be retried after `retry_after_s`."""

    def __init__(self, message: str, retry_after_s: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class Unavailable(RetryableError):
    """The service is overloaded, or one of its dependencies is unreachable."""


class TooMany(RetryableError):
    """The caller has exceeded a quota or a rate limit."""
