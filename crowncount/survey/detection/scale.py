"""Chooses the scale of an image, which is the number of model pixels for each image pixel."""

from typing import NamedTuple

from crowncount.engines.model import Model
from crowncount.errors import BadInput
from crowncount.survey.geo.ground import Ground

_MAX_ENLARGEMENT = 4.0
_MAX_RELIABLE_ENLARGEMENT = 2.5
_MIN_IMAGE_PX = 32
TYPICAL_CROWN_FRACTION = 0.4  # a typical crown's width, as a fraction of `Model.crown_px`


class Scale(NamedTuple):
    x: float
    y: float
    source: str
    warnings: tuple[str, ...] = ()

    def scale_size(self, width: int, height: int) -> tuple[int, int]:
        return max(round(width * self.x), 1), max(round(height * self.y), 1)


def compute_resolution_scale(gsd_m: float, model_gsd_m: float) -> float:
    """Return the scale that resamples an image to the model's resolution, limited to `_MAX_ENLARGEMENT`."""
    return min(gsd_m / model_gsd_m, _MAX_ENLARGEMENT)


def choose_scale(
    width: int, height: int, ground: Ground, model: Model, requested_scale: float | None, crown_px: float | None = None
) -> Scale:
    if requested_scale and crown_px:
        raise BadInput("`scale` and `crown_px` both set the scale. Set only one of them.")
    if requested_scale:
        scale = Scale(requested_scale, requested_scale, "option")
    elif crown_px:
        scale = _scale_by_crown(crown_px, model)
    elif ground.gsd_xy_m and model.gsd_m:
        scale = _scale_by_resolution(ground.gsd_xy_m, model.gsd_m / ground.magnification)
    else:
        scale = _scale_by_size(width, height, model)
    if max(size := scale.scale_size(width, height)) < _MIN_IMAGE_PX:
        warning = f"At this scale the image is {size[0]} x {size[1]} px: too small for a crown."
        return scale._replace(warnings=(*scale.warnings, warning))
    return scale


def _scale_by_crown(crown_px: float, model: Model) -> Scale:
    large_px = model.crown_px or min(model.width, model.height) / 4
    scale = min(large_px * TYPICAL_CROWN_FRACTION / crown_px, _MAX_ENLARGEMENT)
    return Scale(scale, scale, "crown", ("The scale was derived from `crown_px`. `gsd_m` is more reliable.",))


def _scale_by_resolution(gsd_xy_m: tuple[float, float], model_gsd_m: float) -> Scale:
    x, y = (gsd_m / model_gsd_m for gsd_m in gsd_xy_m)
    if (enlargement := max(x, y)) <= _MAX_RELIABLE_ENLARGEMENT:
        return Scale(x, y, "resolution")
    limit = compute_resolution_scale(max(gsd_xy_m), model_gsd_m) / enlargement
    warning = (
        f"At {max(gsd_xy_m) * 100:.4g} cm/px the image is {enlargement:.1f} times coarser than the model's "
        f"resolution of {model_gsd_m * 100:.4g} cm/px. Crowns will be missed or merged: do not rely on the count."
    )
    return Scale(x * limit, y * limit, "resolution", (warning,))


def _scale_by_size(width: int, height: int, model: Model) -> Scale:
    """Choose a scale when the image's resolution or the model's is unknown."""
    if (letterbox_scale := min(model.width / width, model.height / height)) >= 1:
        warnings = []
        if letterbox_scale > _MAX_ENLARGEMENT:
            warnings.append(
                f"The image is small, and was enlarged {letterbox_scale:.0f} times to fill the model's input."
            )
        if model.gsd_m:
            warnings.append("The image's resolution is unknown, so it was letterboxed. `gsd_m` is more reliable.")
        return Scale(letterbox_scale, letterbox_scale, "letterbox", tuple(warnings))
    if model.gsd_m:
        raise BadInput(
            "The image's ground resolution is unknown, and the count depends on it. Set `gsd_m`, the length of ground "
            "that one pixel covers, or `crown_px`, the width of a typical crown in pixels."
        )
    warning = (
        "The image's scale was assumed to be the model's. The model does not state its ground resolution. "
        "Set `scale` or `crown_px` for a reliable count."
    )
    return Scale(1, 1, "assumed", (warning,))
