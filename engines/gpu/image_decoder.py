"""Puts images into GPU memory. Valid baseline JPEGs are decoded there, and all other images on the CPU."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
from pycuda import driver

from crowncount.engines.gpu.jpeg import JpegDecoder
from crowncount.engines.gpu.pool import DeviceBufferPool, DeviceFrame
from crowncount.engines.gpu.streams import CudaStream
from crowncount.engines.hardware import count_usable_cores
from crowncount.engines.pixels import HostFrame, decode_on_cpu
from crowncount.engines.runtime import EncodedImage, InferenceRequest, Size
from crowncount.errors import CrowncountError, Unavailable


class ImageDecoder:
    """Call its methods with the GPU's context current, from at most `thread_count` threads at once."""

    def __init__(self, device_index: int, kernels: Any, thread_count: int, max_batch_size: int) -> None:
        self._pool = DeviceBufferPool()
        self._cpu_executor = ThreadPoolExecutor(count_usable_cores(), "crowncount_decode")
        self._idle_decoders = deque(JpegDecoder(device_index, kernels, max_batch_size) for _ in range(thread_count))

    def decode_images(self, requests: Sequence[InferenceRequest]) -> tuple[list[DeviceFrame | CrowncountError], int]:
        """Return each request's frame or error, and the number of JPEGs that the CPU had to decode."""
        decoder = self._idle_decoders.pop()  # the most recently used, for which the buffers already have views
        try:
            results: dict[int, DeviceFrame | CrowncountError] = {}
            with suppress(driver.MemoryError):  # the CPU path needs less device memory, and fails each image alone
                results |= self._decode_jpegs(requests, decoder)
            remaining = [index for index in range(len(requests)) if index not in results]
            if remaining:
                host_frames = list(self._cpu_executor.map(decode_on_cpu, [requests[index] for index in remaining]))
                for index, frame in zip(remaining, host_frames, strict=True):
                    results[index] = (
                        self._upload_frame(frame, decoder.stream) if isinstance(frame, HostFrame) else frame
                    )
                decoder.stream.synchronize()
        finally:
            self._idle_decoders.append(decoder)
        fallback_count = sum(getattr(requests[index].image, "format", None) == "JPEG" for index in remaining)
        return [results[index] for index in range(len(requests))], fallback_count

    def close(self) -> None:
        self._cpu_executor.shutdown()
        self._pool.clear()
        self._idle_decoders.clear()

    def _decode_jpegs(self, requests: Sequence[InferenceRequest], decoder: JpegDecoder) -> dict[int, DeviceFrame]:
        indices, files, frames = [], [], []
        for index, request in enumerate(requests):
            image = request.image
            if isinstance(image, EncodedImage) and (image.format, image.mode, image.orientation) == ("JPEG", "RGB", 1):
                indices.append(index)
                files.append(image.data)
                frames.append(self._allocate_frame(image.width, image.height, request.size))
        return {indices[position]: frames[position] for position in decoder.decode_files(files, frames)}

    def _upload_frame(self, host_frame: HostFrame, stream: CudaStream) -> DeviceFrame | Unavailable:
        height, width, _ = host_frame.pixels.shape
        try:
            frame = self._allocate_frame(width, height, host_frame.size)
        except driver.MemoryError:
            return Unavailable(f"The GPU has too little free memory for an image of {width} x {height} pixels.")
        driver.memcpy_htod_async(frame.address, np.ascontiguousarray(host_frame.pixels), stream.cuda)
        return frame

    def _allocate_frame(self, width: int, height: int, size: Size) -> DeviceFrame:
        return DeviceFrame(self._pool, self._pool.acquire_buffer(width * height * 3), width, height, size)
