"""The two papers' networks and losses, on top of Ultralytics.

Ultralytics reads its switches once, when it is first imported. Every import of it is inside this package, so they are
set here.
"""

import atexit
import os
import shutil
import tempfile

from crowncount.engines.hardware import count_usable_cores

# Ultralytics writes a settings file on import: keep it away from the user's own.
_settings_directory = tempfile.mkdtemp(prefix="crowncount-ultralytics-")
atexit.register(shutil.rmtree, _settings_directory, ignore_errors=True)

# By default Ultralytics allows one thread, and idle OpenMP threads spin long enough to stall a shared core.
os.environ.setdefault("OMP_NUM_THREADS", str(count_usable_cores()))
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
os.environ.update(
    YOLO_CONFIG_DIR=_settings_directory,
    YOLO_OFFLINE="true",
    YOLO_AUTOINSTALL="false",
    YOLO_VERBOSE="false",
    ULTRALYTICS_SAFE_LOAD="true",
    ORT_DISABLE_TELEMETRY="1",  # onnxslim folds constants with ONNX Runtime, which reports its use by default
)
