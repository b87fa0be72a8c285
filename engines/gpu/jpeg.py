"""Decodes JPEGs on the GPU with nvImageCodec.

The hardware decoder reports success for damaged data, and fills in what is missing. So the kernels in jpeg.cu validate
each scan first, and only a strictly valid file is decoded here. The CPU's decoder accepts or refuses every other file,
which gives both devices the same result for any damage.
"""

import importlib
import logging
import os
import tempfile
from collections.abc import Sequence
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from pycuda import driver

from crowncount.engines.gpu.jpeg_header import parse_header
from crowncount.engines.gpu.pool import DeviceFrame
from crowncount.engines.gpu.streams import CudaStream

log = logging.getLogger("crowncount.engine")
SCAN_JOB = np.dtype(
    [("layout", "u8"), ("last_pixels", "u8"), ("scan_bytes", "i4"), ("chunk_bytes", "i4"), ("valid", "i4")], align=True
)
_BACKENDS = ("HW_GPU_ONLY", "GPU_ONLY", "HYBRID_CPU_GPU")
_MIN_CHUNK_BYTES, _MAX_CHUNKS, _CHUNK_STATE_BYTES = 256, 4096, 48
_BLOCK_THREADS = 64
_MAX_FILE_BYTES = 64 << 20  # bounds the page-locked upload buffer; the CPU decodes larger files
_STDERR = 2


@cache
def load_nvimgcodec() -> ModuleType:
    """Import nvImageCodec. Call it with a context current, or the import creates one on the first GPU.

    The import writes to standard error about every codec that it cannot load. Only the line about JPEG is logged.
    """
    os.environ.setdefault("PYNVIMGCODEC_VERBOSITY", "0")
    with tempfile.TemporaryFile("w+", errors="replace") as captured:
        stderr = os.dup(_STDERR)
        os.dup2(captured.fileno(), _STDERR)
        try:
            module = importlib.import_module("nvidia.nvimgcodec")
        finally:
            os.dup2(stderr, _STDERR)
            os.close(stderr)
        captured.seek(0)
        for line in captured:
            if "nvjpeg library" in line.lower():
                log.warning("%s", line.strip())
    return module


class JpegDecoder:
    """Serves one thread at a time. Call its methods with the GPU's context current."""

    def __init__(self, device_index: int, kernels: Any, max_batch_size: int) -> None:
        self.stream = CudaStream(high_priority=True)  # or decoding waits behind whole batches
        self._codec = codec = load_nvimgcodec()
        backends = [codec.Backend(getattr(codec.BackendKind, kind)) for kind in _BACKENDS]
        options = ":fancy_upsampling=1"  # as libjpeg does on the CPU
        self._decoder = codec.Decoder(device_id=device_index, max_num_cpu_threads=2, backends=backends, options=options)
        self._parameters = codec.DecodeParams(apply_exif_orientation=False)
        self._guess_states, self._read_segments, self._validate_scans, self._verify_frames = map(
            kernels.get_function, ("guess_states", "read_segments", "validate_scans", "verify_frames")
        )
        self._jobs = driver.pagelocked_empty((max_batch_size,), SCAN_JOB)
        self._device_jobs = driver.mem_alloc(self._jobs.nbytes)
        self._device_chunks = driver.mem_alloc(max_batch_size * _MAX_CHUNKS * _CHUNK_STATE_BYTES)
        self._upload_buffer = np.empty(0, np.uint8)

    def decode_files(self, files: Sequence[bytes | memoryview], frames: Sequence[DeviceFrame]) -> list[int]:
        """Decode each valid file into its frame, and return the indices of those files."""
        headers = {
            index: header
            for index, file in enumerate(files)
            if len(file) <= _MAX_FILE_BYTES and (header := parse_header(file))
        }
        if not headers:
            return []
        self._enqueue_validation(
            [(layout, memoryview(files[i])[start:], frames[i]) for i, (layout, start) in headers.items()]
        )
        if not (valid_indices := self._read_valid_indices(list(headers))):
            return []
        try:
            images = self._decoder.decode(
                [np.frombuffer(files[index], np.uint8) for index in valid_indices],
                images=[self._get_image_view(frames[index]) for index in valid_indices],
                params=self._parameters,
                cuda_stream=self.stream.handle,
            )
        except RuntimeError, ValueError:  # one header that it cannot parse fails the whole call
            images = [None] * len(valid_indices)
        self.stream.launch_kernel(self._verify_frames, (1, len(headers), 1), (1, 1, 1), self._device_jobs)
        refused = {index for index, image in zip(valid_indices, images, strict=True) if image is None}
        return [index for index in self._read_valid_indices(list(headers)) if index not in refused]

    def _enqueue_validation(self, scans: Sequence[tuple[bytes, memoryview, DeviceFrame]]) -> None:
        """Upload each layout and scan, and enqueue the kernels that set `valid` in its job."""
        sizes = [(len(layout) + len(scan) + 15) // 16 * 16 for layout, scan, _ in scans]
        total_bytes = sum(sizes)
        if total_bytes > len(self._upload_buffer):
            capacity = 1 << max(total_bytes.bit_length(), 22)
            self._device_scans, self._upload_buffer = (
                driver.mem_alloc(capacity),
                driver.pagelocked_empty((capacity,), np.uint8),
            )
        upload, offset, jobs, max_chunks = self._upload_buffer.data, 0, [], 0
        for (layout, scan, frame), size in zip(scans, sizes, strict=True):
            scan_offset = offset + len(layout)
            upload[offset:scan_offset], upload[scan_offset : scan_offset + len(scan)] = layout, scan
            chunk_bytes = max(_MIN_CHUNK_BYTES, len(scan) // _MAX_CHUNKS + 1)
            max_chunks = max(max_chunks, len(scan) // chunk_bytes + 1)
            last_pixels = frame.address + frame.width * frame.height * 3 // 4 * 4 - 8
            jobs.append((int(self._device_scans) + offset, last_pixels, len(scan), chunk_bytes, False))
            offset += size
        self._jobs[: len(jobs)] = jobs

        stream, arguments = self.stream, (self._device_jobs, self._device_chunks, np.int32(max_chunks))
        driver.memcpy_htod_async(self._device_scans, self._upload_buffer[:total_bytes], stream.cuda)
        driver.memcpy_htod_async(self._device_jobs, self._jobs.view(np.uint8), stream.cuda)
        grid, block = (-(-max_chunks // _BLOCK_THREADS), len(jobs), 1), (_BLOCK_THREADS, 1, 1)
        stream.launch_kernel(self._guess_states, grid, block, *arguments)
        stream.launch_kernel(self._read_segments, grid, block, *arguments)
        stream.launch_kernel(self._validate_scans, (1, len(jobs), 1), (1, 1, 1), *arguments)

    def _read_valid_indices(self, file_indices: list[int]) -> list[int]:
        """Wait for the stream, and return those of `file_indices` whose job is valid."""
        driver.memcpy_dtoh_async(self._jobs.view(np.uint8), self._device_jobs, self.stream.cuda)
        self.stream.synchronize()
        return [index for index, valid in zip(file_indices, self._jobs["valid"].tolist(), strict=False) if valid]

    def _get_image_view(self, frame: DeviceFrame) -> Any:
        """Return nvImageCodec's view of `frame`, which is cached with its buffer for the next image of that size."""
        buffer, width, height = frame.buffer, frame.width, frame.height
        if buffer.view_size != (width, height):
            buffer.view_size, buffer.views = (width, height), {}
        if self.stream.handle not in buffer.views:
            layout = {"shape": (height, width, 3), "strides": (width * 3, 3, 1), "typestr": "|u1", "version": 3}
            pixels = SimpleNamespace(__cuda_array_interface__=layout | {"data": (frame.address, False)})
            buffer.views[self.stream.handle] = self._codec.as_image(pixels, cuda_stream=self.stream.handle)
        return buffer.views[self.stream.handle]
