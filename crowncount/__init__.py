"""Finds, names and counts tree crowns in drone imagery.

with crowncount.Detector() as detector:
    result = detector.detect("orchard.tif")
crowncount.save(result, "trees.gpkg")
"""

# GDAL loads the system's libexpat. If that is older than Python's own and loads first, pyexpat cannot be imported.
import pyexpat  # noqa: F401
from typing import TYPE_CHECKING, Any

from crowncount.errors import BadImage, BadInput, BadModel, CrowncountError, EngineError, TooLarge, UnsupportedFormat

if TYPE_CHECKING:
    from crowncount.api import (
        Change,
        Classifier,
        Detector,
        Plots,
        Result,
        Survey,
        Tree,
        classify,
        compare,
        detect,
        open_survey,
        save,
    )

__all__ = [
    "BadImage",
    "BadInput",
    "BadModel",
    "Change",
    "Classifier",
    "CrowncountError",
    "Detector",
    "EngineError",
    "Plots",
    "Result",
    "Survey",
    "TooLarge",
    "Tree",
    "UnsupportedFormat",
    "classify",
    "compare",
    "detect",
    "open_survey",
    "save",
]


def __getattr__(name: str) -> Any:
    """The libraries behind the API take a second to import, which `crowncount --help` should not wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'crowncount' has no attribute '{name}'")
    from crowncount import api

    return getattr(api, name)
