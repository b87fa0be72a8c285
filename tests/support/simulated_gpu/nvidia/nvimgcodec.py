"""nvImageCodec over host memory. Like the hardware decoder, it fills in a damaged JPEG and reports success.

With the file `no-decoder` in the SIMULATED_FAULTS directory, it refuses every image. With `skip-decoding`,
it reports success and writes nothing.
"""

import enum
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import simplejpeg
from pycuda import driver

driver.require_context()  # the real import would make one on the first GPU
os.write(2, b"Failed to load nvjpeg2k library! Please install nvJPEG2000\n")

BackendKind = Backend = enum.Enum("BackendKind", "CPU_ONLY GPU_ONLY HYBRID_CPU_GPU HW_GPU_ONLY")
DecodeParams = SimpleNamespace


def as_image(source, cuda_stream):
    interface = source.__cuda_array_interface__
    return driver.view_memory(interface["data"][0], interface["shape"])


class Decoder:
    def __init__(self, device_id, max_num_cpu_threads, backends, options):
        assert BackendKind.CPU_ONLY not in backends
        driver.require_context()

    def decode(self, files, images, params, cuda_stream):
        assert not params.apply_exif_orientation
        if Path(os.environ["SIMULATED_FAULTS"], "no-decoder").exists():
            return [None] * len(files)
        return [self._decode(file, image, cuda_stream) for file, image in zip(files, images, strict=True)]

    def _decode(self, file, image, stream):
        pixels = simplejpeg.decode_jpeg(file, strict=False)
        if not Path(os.environ["SIMULATED_FAULTS"], "skip-decoding").exists():
            driver.enqueue_operation(stream, lambda: np.copyto(image, pixels))
        return image
