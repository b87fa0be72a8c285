"""The result of calibration on real images, which is stored in the model file's metadata."""

import hashlib

from onnx import ModelProto, helper
from pydantic import BaseModel, ValidationError

_KEY = "calibration"


class Calibration(BaseModel, allow_inf_nan=False):
    weights: str = ""  # SHA-256 of the weights, since a fine-tuned model may inherit its parent's metadata
    ranges: dict[str, tuple[float, float]] = {}  # of the quantized tensors; empty unless INT8 agreed with FP32
    score_shift: float = 0  # added to INT8's class logits, so that as many trees pass the threshold as in FP32
    wide: bool = False  # whether its detections in wide tiles agreed with those at its own size

    @classmethod
    def read(cls, proto: ModelProto) -> Calibration:
        """Read the calibration. Return an empty one if it is missing or was made for different weights."""
        text = next((entry.value for entry in proto.metadata_props if entry.key == _KEY), "")
        try:
            stored = cls.model_validate_json(text)
        except ValidationError:
            return cls()
        return stored if stored.weights == _hash_weights(proto) else cls()

    def write(self, proto: ModelProto) -> None:
        entries = {entry.key: entry.value for entry in proto.metadata_props}
        entries[_KEY] = self.model_copy(update={"weights": _hash_weights(proto)}).model_dump_json()
        helper.set_model_props(proto, entries)


def _hash_weights(proto: ModelProto) -> str:
    digest = hashlib.sha256()
    for tensor in proto.graph.initializer:
        digest.update(tensor.SerializeToString())
    return digest.hexdigest()
