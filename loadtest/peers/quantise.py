"""Turn an OpenVINO model into INT8 with NNCF, as Ultralytics' export does. The arguments are its file, then images."""

import sys
from pathlib import Path

import cv2
import numpy as np

for telemetry_module in ("openvino.tools.ovc", "openvino_telemetry"):  # they send usage events
    sys.modules[telemetry_module] = None  # type: ignore[assignment]

import nncf  # noqa: E402
import openvino  # noqa: E402

if __name__ == "__main__":
    path, *images = sys.argv[1:]
    network = openvino.Core().read_model(Path(path).read_bytes(), Path(path).with_suffix(".bin").read_bytes())
    tiles = [cv2.dnn.blobFromImage(np.asarray(cv2.imread(image)), 1 / 255, swapRB=True) for image in images]
    in_head = next(op.get_friendly_name() for op in network.get_ops() if "/dfl/" in op.get_friendly_name())
    head = in_head.partition("/dfl/")[0]
    decoding = nncf.IgnoredScope(patterns=[rf"{head}/(dfl|Add|Sub|Mul|Div|Sigmoid|Concat).*"])
    quantised = nncf.quantize(
        network, nncf.Dataset(tiles), preset=nncf.QuantizationPreset.MIXED, ignored_scope=decoding
    )
    openvino.save_model(quantised, path)
