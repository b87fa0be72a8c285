"""Messages between a client process and an engine process, over a Unix socket in a private directory.

The client sends an id with an InferenceRequest, with a Model to load, or with None to cancel that request. The engine
responds to every id: with the Candidates, the model's Precision, an exception, or None after a
cancellation. The response also means that the engine no longer reads the request's image from shared memory.

Every request of a GPU passes through one engine process, so the encoding avoids copies and pickles plain values.
"""

import asyncio
import pickle
import struct
from collections.abc import Callable
from dataclasses import fields
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np

from crowncount.engines.runtime import EncodedImage, InferenceRequest
from crowncount.service.processes.shared_memory import SharedArena, map_arena

_BUFFER_BYTES = 1 << 20
_LENGTH = struct.Struct("<Q")
_get_request_fields = attrgetter(*(field.name for field in fields(InferenceRequest)))
_get_image_fields = attrgetter(*(field.name for field in fields(EncodedImage)))


class ModelNotLoaded(Exception):
    """The response to a request for a model that the engine has unloaded, or lost in a restart."""


class IpcChannel(asyncio.BufferedProtocol):
    """One end of a connection. The client's end has an `arena`; images that do not fit in it go over the socket."""

    def __init__(
        self, on_message: Callable[[int, Any], None], on_close: Callable[[], None], arena: SharedArena | None = None
    ) -> None:
        self._on_message, self._on_close, self._arena = on_message, on_close, arena
        self._peer_memory = memoryview(b"")  # the client's arena, on the engine's end
        self._allocations: dict[int, range] = {}  # in `arena`, by request id
        self._buffer = self._default_buffer = np.empty(_BUFFER_BYTES, np.uint8).data
        self._filled_bytes = 0
        self._unsent: list[bytes] = []

    def send_message(self, message_id: int, content: object) -> None:
        """Queue a message. All messages of one iteration of the event loop are sent in one write."""
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush_messages)
        message = pickle.dumps((message_id, self._encode_content(message_id, content)), pickle.HIGHEST_PROTOCOL)
        self._unsent += _LENGTH.pack(len(message)), message

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        if self._arena:
            self.send_message(-1, self._arena.path)

    def connection_lost(self, exc: Exception | None) -> None:
        for message_id in list(self._allocations):
            self._release_image(message_id)
        self._on_close()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[self._filled_bytes :]

    def buffer_updated(self, nbytes: int) -> None:
        buffer, start, end, message_bytes = self._buffer, 0, self._filled_bytes + nbytes, 0
        while end - start >= _LENGTH.size:
            message_bytes = _LENGTH.size + _LENGTH.unpack_from(buffer, start)[0]
            if end - start < message_bytes:
                break
            self._receive_message(*pickle.loads(buffer[start + _LENGTH.size : start + message_bytes]))
            start, message_bytes = start + message_bytes, 0
        self._filled_bytes = end - start
        if start or message_bytes > len(buffer):  # an oversized message gets a buffer of its own
            fits = message_bytes <= _BUFFER_BYTES
            self._buffer = self._default_buffer if fits else np.empty(message_bytes, np.uint8).data
            self._buffer[: self._filled_bytes] = buffer[start:end]

    def _flush_messages(self) -> None:
        unsent, self._unsent = self._unsent, []
        if not self._transport.is_closing():
            self._transport.writelines(unsent)

    def _encode_content(self, message_id: int, content: object) -> object:
        if isinstance(content, list):
            return [rows.tobytes() for rows in content]
        if not isinstance(content, InferenceRequest):
            return content
        model, image, *options = _get_request_fields(content)
        if isinstance(image, EncodedImage):
            data, *header = _get_image_fields(image)
        else:
            data, header = np.ascontiguousarray(image).data.cast("B"), [image.shape]
        if self._arena and (allocation := self._arena.store_bytes(data)):
            self._allocations[message_id] = allocation
            return model, (allocation.start, allocation.stop), header, options
        return model, bytes(data), header, options

    def _receive_message(self, message_id: int, content: Any) -> None:
        if isinstance(content, tuple):
            model, data, header, options = content
            if isinstance(data, tuple):
                data = self._peer_memory[data[0] : data[1]]
            image = EncodedImage(data, *header) if len(header) > 1 else np.ndarray(header[0], np.uint8, data)
            content = InferenceRequest(model, image, *options)
        elif isinstance(content, list):
            content = [np.frombuffer(rows, np.float32).reshape(-1, 6) for rows in content]
        elif isinstance(content, Path):
            self._peer_memory = map_arena(content)
            return
        self._release_image(message_id)
        self._on_message(message_id, content)

    def _release_image(self, message_id: int) -> None:
        if self._arena and (allocation := self._allocations.pop(message_id, None)):
            self._arena.release_range(allocation)
