"""Computes the resolution and position of one drone photo, as a pinhole camera above a level canopy.

Warnings contain no value that differs between the photos of a flight, so that a set of photos reports each once.
"""

import math
from dataclasses import replace

import numpy as np

from crowncount.errors import BadInput
from crowncount.survey.geo.camera import Camera, get_ray_homography, get_rotation_matrix, get_tilt_deg
from crowncount.survey.geo.ground import Ground
from crowncount.survey.geo.placement import CameraPlacement
from crowncount.survey.options import Options

MAX_TILT_DEG = 10
_MAX_TILT_FOR_SCALE_DEG = 60
MIN_CLEARANCE_M = 2
_MAX_CANOPY_M, _MAX_CANOPY_FRACTION = 40, 0.75  # the tallest canopy that a range allows for; of the flying height

_NO_CANOPY_HEIGHT = (
    "The count, sizes and positions are estimates, for a canopy level with the take-off point. Its height is unknown, "
    "so the area and the density are ranges. Set `canopy_height_m` or `heights`, or survey the flight with `as_one`."
)
_OBLIQUE = f"The photo has no coordinates, area or crown sizes: it is oblique, by over {MAX_TILT_DEG} degrees."
_NO_PITCH = (
    "The camera's angles are not recorded, so the photo has no coordinates, area or crown sizes, and its count "
    "holds only if it looks straight down. If it does, set `gsd_m`, and `heading_deg` for coordinates."
)
_RESIZED = "The photo is not the size that it was taken at. If it was cropped, not resized, set `gsd_m`."
_EDITED = (
    "An editor has saved the photo and may have rotated it, so it has no coordinates. "
    "Set `heading_deg`, or survey the whole flight with `as_one`."
)


def estimate_photo_ground(camera: Camera, options: Options) -> Ground:
    tilt = get_tilt_deg(camera.attitude)
    ground = _estimate_resolution(camera, options, tilt)
    if tilt > MAX_TILT_DEG + 1e-6:
        return _disable_measurement(ground, f"it is oblique, {tilt:.0f} degrees from straight down", _OBLIQUE)
    if ground.source == "drone":
        if camera.tilt_rotation is None:
            return _disable_measurement(ground, "the camera's angles are not recorded", _NO_PITCH)
        warnings = [_format_canopy_warning(options.canopy_height_m)]
        if camera.resized:
            warnings.append(_RESIZED)
        ground = replace(ground, warnings=tuple(warnings))
        if options.canopy_height_m is None and camera.height_m:
            ground = replace(ground, min_scale=1 - min(_MAX_CANOPY_M / camera.height_m, _MAX_CANOPY_FRACTION))
    if not (ground.gsd_m and camera.focal_px):
        return ground

    if camera.lonlat is None:
        return replace(ground, why_unmapped="its position is not recorded")
    if options.heading_deg is None:
        if camera.heading_deg is None or camera.tilt_rotation is None:
            return replace(ground, why_unmapped="the camera's angles are not recorded, and no `heading_deg` is given")
        if camera.edited:
            reason = "an editor may have rotated it, and no `heading_deg` is given"
            return replace(ground, why_unmapped=reason, warnings=(*ground.warnings, _EDITED))
    rays = get_ray_homography(camera.size, camera.focal_px) @ _get_storage_homography(camera)
    attitude = camera.attitude if options.heading_deg is None else _apply_heading(camera, rays, options.heading_deg)
    height_m = ground.gsd_m * camera.focal_px * math.cos(math.radians(tilt))
    to_north_east = np.diag([height_m, height_m, 1]) @ attitude @ rays
    return replace(ground, placement=CameraPlacement(list(camera.lonlat), to_north_east.tolist()))


def _estimate_resolution(camera: Camera, options: Options, tilt: float) -> Ground:
    """Return a `Ground` with the resolution at the photo's centre, or with the reason why it is unknown."""
    if options.gsd_m:
        base = Ground(estimated=camera.focal_px is not None, why_unmapped="its focal length is not known")
        return base.with_gsd(options.gsd_m)
    if camera.height_m is None:
        return Ground(why_unmapped="its height above the ground is not recorded")
    if camera.focal_px is None:
        return _make_unknown_ground("its focal length is missing, or it was cropped or zoomed")
    if tilt > _MAX_TILT_FOR_SCALE_DEG:
        return _make_unknown_ground("it is oblique")
    height_m = camera.height_m - (options.canopy_height_m or 0)
    if height_m < MIN_CLEARANCE_M and options.canopy_height_m:
        raise BadInput(
            f"`canopy_height_m` of {options.canopy_height_m:g} must be at least {MIN_CLEARANCE_M} m below the drone, "
            f"which flew {camera.height_m:g} m above take-off."
        )
    if height_m < MIN_CLEARANCE_M:
        return _make_unknown_ground(f"it was taken less than {MIN_CLEARANCE_M} m above take-off")
    gsd_m = height_m / math.cos(math.radians(tilt)) / camera.focal_px
    return Ground((gsd_m, gsd_m), gsd_m**2, "drone", estimated=True)


def _make_unknown_ground(reason: str) -> Ground:
    return Ground(why_unmapped=reason, warnings=(f"The photo's ground resolution cannot be computed: {reason}.",))


def _disable_measurement(ground: Ground, reason: str, warning: str) -> Ground:
    """Keep the resolution, which sets the model's scale, and remove the pixel area, so that nothing is measured."""
    return replace(ground, pixel_area_m2=None, estimated=True, why_unmapped=reason, warnings=(warning,))


def _format_canopy_warning(canopy_height_m: float | None) -> str:
    if canopy_height_m is None:
        return _NO_CANOPY_HEIGHT
    return f"The count, sizes, area and positions are estimates, for a canopy {canopy_height_m:g} m above take-off."


def _get_storage_homography(camera: Camera) -> np.ndarray:
    """Return the homography from upright pixels to stored pixels."""
    upright = camera.size[::-1] if camera.orientation.swap else camera.size
    origin, across, down = camera.orientation.restore_boxes(
        np.array([[0, 0, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1]]), *upright
    )[:, :2]
    return np.vstack([np.column_stack([across - origin, down - origin, origin]), [0, 0, 1]])


def _apply_heading(camera: Camera, rays: np.ndarray, heading_deg: float) -> np.ndarray:
    """Return the camera's attitude, rotated so that the top of the upright photo points to `heading_deg`."""
    north, east, _ = camera.attitude @ rays @ (0, -1, 0)
    rotation = get_rotation_matrix("yaw", heading_deg - math.degrees(math.atan2(east, north)))
    # An editor rotates the photo about the optical axis. A compass error rotates it about the vertical.
    return camera.attitude @ rotation if camera.edited else rotation @ camera.attitude
