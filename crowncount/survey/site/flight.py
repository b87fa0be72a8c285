"""Computes a flight's layout: matches the photos, adjusts their poses, and assigns the ground to them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from pyproj import CRS
from scipy import sparse

from crowncount.errors import BadInput
from crowncount.names import format_truncated_list
from crowncount.survey.geo.camera import Camera, get_ray_homography, get_tilt_deg
from crowncount.survey.geo.placement import get_lonlat_transformer
from crowncount.survey.imagery.raster import check_size
from crowncount.survey.options import SurveySettings
from crowncount.survey.remote import RemoteFile
from crowncount.survey.site import adjustment, canopy, exposure, matching, seams
from crowncount.survey.site.adjustment import CameraPoses
from crowncount.survey.site.layout import FlightLayout, SiteLayout, format_exclusions
from crowncount.survey.site.photos import decode_photo

_MAX_TILT_DEG = 20
_THUMBNAIL_PX = 200  # the longer side of a photo in the plane sweep and the seam search
_GPS_ERROR_M, _HEIGHT_ERROR_M, _UNKNOWN_HEIGHT_ERROR_M = 3, 0.5, 5
_TILT_ERROR_DEG, _UNKNOWN_TILT_ERROR_DEG = 1, 5
_MIN_SHARED_POINTS = 8
_MIN_PARALLAX = 0.05  # the baseline, as a fraction of the distance, at which a point's depth is usable
_ROTATED_DEG = 45
_MAX_DRIFT_M, _MIN_INLIER_FRACTION = 4 * _GPS_ERROR_M, 0.6
# A photo alone is scaled for the take-off level, so the model sees a tall canopy enlarged, and finds more of its trees.
# A flight is enlarged likewise, so that both count alike, but only this far, since its true scale is known.
_MAX_MAGNIFICATION = 1.25
_UNMATCHED = "Too little of it matches the other photos."
_OBLIQUE = f"It looks over {_MAX_TILT_DEG} degrees from straight down."
_REMEDY = "Make an orthomosaic of them, with OpenDroneMap for example, and count that."
_NO_FLIGHT = f"No two photos could be matched: they must look straight down, and overlap by half or more. {_REMEDY}"
_INCONSISTENT = f"The photos cannot be placed well enough to count: their overlap contradicts their GPS. {_REMEDY}"


@dataclass(frozen=True)
class FlightPhoto:
    index: int  # in the list of files
    camera: Camera
    to_rays: np.ndarray  # from normalised photo coordinates
    thumbnail: np.ndarray


def fit_flight(
    files: Sequence[Path | RemoteFile],
    names: list[str],
    cameras: dict[int, Camera],
    unusable: dict[int, str],
    settings: SurveySettings,
    progress: Callable[[int, int], None],
) -> SiteLayout:
    photos, keypoints, excluded, steps = [], [], dict(unusable), 3 * len(cameras)
    for done, (index, camera) in enumerate(cameras.items()):
        progress(done, steps)
        try:
            photo, features = _extract_features(index, files[index], camera, settings)
        except BadInput as error:
            excluded[index] = str(error)
        else:
            photos.append(photo)
            keypoints.append(features)
    if len(photos) < 2:
        raise BadInput(" ".join([_NO_FLIGHT, *format_exclusions(excluded, names)]))

    utm, recorded = _get_recorded_poses([photo.camera for photo in photos])
    pairs, matches = matching.select_pairs(recorded.positions[:, :2]), []
    for done, pair in enumerate(pairs):
        progress(len(cameras) + done * len(cameras) // len(pairs), steps)
        if match := matching.match_pair(keypoints, *pair):
            matches.append(match)
    if not matches:
        raise BadInput(_NO_FLIGHT)
    start, distance_m = adjustment.estimate_initial_poses(recorded, keypoints, matches)
    if not 2 < distance_m < 2000:
        raise BadInput(_INCONSISTENT)
    observed = matching.build_tracks(keypoints, matches)
    errors = np.array([_get_prior_errors(photo.camera) for photo in photos])
    del keypoints, matches  # they use most of the memory
    check = partial(progress, 2 * len(cameras), steps)
    solution = adjustment.adjust_bundle(start, errors, observed, distance_m, check)

    is_nadir = np.array([get_tilt_deg(attitude) <= _MAX_TILT_DEG for attitude in solution.poses.attitudes])
    connected = _find_largest_component(
        observed.select_rows(solution.inlier_mask & is_nadir[observed.photos]), len(photos)
    )
    excluded |= {photos[row].index: _UNMATCHED if is_nadir[row] else _OBLIQUE for row in np.flatnonzero(~connected)}
    points = _select_triangulated(solution, observed, solution.inlier_mask & connected[observed.photos], distance_m)
    if not len(points):
        raise BadInput(_NO_FLIGHT)
    if connected.sum() <= is_nadir.sum() / 2:
        raise BadInput(f"Only {connected.sum()} of the {len(photos)} photos could be matched to each other. {_REMEDY}")
    drift_m = np.linalg.norm(solution.poses.positions - recorded.positions, axis=1)[connected]
    inlier_fraction = solution.inlier_mask[connected[observed.photos]].mean()
    if np.mean(drift_m > _MAX_DRIFT_M) > 0.25 or inlier_fraction < _MIN_INLIER_FRACTION:
        raise BadInput(_INCONSISTENT)
    photos = [photo for photo, retained in zip(photos, connected, strict=True) if retained]
    poses = CameraPoses(solution.poses.positions[connected], solution.poses.attitudes[connected])
    distance_m = float(np.median(points[:, 2]) - np.median(poses.positions[:, 2]))

    transform, size, layout = _build_layout(photos, poses, points, distance_m, settings, check)
    near_m, treetops_m, far_m = _get_depth_percentiles(layout) * math.hypot(*transform[:2])
    distances = " to ".join(dict.fromkeys([f"{near_m:.0f}", f"{far_m:.0f}"]))
    warnings = [
        f"The count, sizes and area are estimates, from {len(photos)} overlapping photos whose canopy was measured to "
        f"be {distances} m below the drone. Positions are as good as its GPS.",
        *format_exclusions(excluded, names),
    ]
    adjusted = zip(photos, poses.attitudes, strict=True)
    if rotated := [names[photo.index] for photo, attitude in adjusted if _is_rotated(photo.camera, attitude)]:
        warnings.append(f"These photos had wrong headings, which were corrected: {format_truncated_list(rotated, 10)}.")
    progress(steps, steps)
    recorded_m = np.median([photo.camera.height_m or treetops_m for photo in photos])
    magnification = float(np.clip(recorded_m / treetops_m, 1, _MAX_MAGNIFICATION))
    return SiteLayout(names, utm, transform, *size, layout, None, sorted(excluded.items()), warnings, magnification)


def _extract_features(
    index: int, file: Path | RemoteFile, camera: Camera, settings: SurveySettings
) -> tuple[FlightPhoto, matching.Keypoints]:
    if camera.focal_px is None:
        raise BadInput("Its focal length is missing, or it was cropped or zoomed.")
    if get_tilt_deg(camera.attitude) > _MAX_TILT_DEG:
        raise BadInput(_OBLIQUE)
    pixels = decode_photo(file, max(max(camera.size) / matching.MATCHED_SIDE_PX, 1), settings)
    rays = get_ray_homography(camera.size, camera.focal_px) @ np.diag([*camera.size, 1])
    keypoints = matching.find_keypoints(pixels, rays @ np.diag([1 / pixels.shape[1], 1 / pixels.shape[0], 1]))
    size = [math.ceil(side * _THUMBNAIL_PX / max(camera.size)) for side in camera.size]
    return FlightPhoto(index, camera, rays, cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)), keypoints


def _get_recorded_poses(cameras: list[Camera]) -> tuple[str, CameraPoses]:
    """Return the flight's UTM zone, and the recorded poses in it."""
    lonlats = np.array([camera.lonlat for camera in cameras])
    lon, lat = np.quantile(lonlats, 0.5, axis=0, method="lower")
    utm = CRS.from_epsg((32601 if lat >= 0 else 32701) + int(lon + 180) // 6 % 60).to_wkt()
    # A photo far outside the zone projects to infinity. Any finite position will do, since it matches nothing.
    east, north = np.nan_to_num(
        get_lonlat_transformer(utm).transform(lonlats[:, 0], lonlats[:, 1], direction="INVERSE"), posinf=0, neginf=0
    )
    median_m = np.median([camera.height_m for camera in cameras if camera.height_m is not None] or [0])
    down = [0 if camera.height_m is None else median_m - camera.height_m for camera in cameras]
    return utm, CameraPoses(np.column_stack([north, east, down]), np.array([camera.attitude for camera in cameras]))


def _get_prior_errors(camera: Camera) -> list[float]:
    """Return the expected errors of the recorded north, east, height and two tilt angles."""
    tilt = math.radians(_UNKNOWN_TILT_ERROR_DEG if camera.tilt_rotation is None else _TILT_ERROR_DEG)
    height_m = _UNKNOWN_HEIGHT_ERROR_M if camera.height_m is None else _HEIGHT_ERROR_M
    return [_GPS_ERROR_M, _GPS_ERROR_M, height_m, tilt, tilt]


def _find_largest_component(observed: matching.Observations, photo_count: int) -> np.ndarray:
    """Return a mask of the photos in the largest component that shared points connect."""
    incidence = sparse.csr_array(
        (np.ones(len(observed.photos)), (observed.photos, observed.points)), (photo_count, len(observed.points) + 1)
    )
    labels = matching.label_components(photo_count, np.array((incidence @ incidence.T >= _MIN_SHARED_POINTS).nonzero()))
    sizes = np.bincount(labels)
    return (labels == sizes.argmax()) & (sizes.max() > 1)


def _select_triangulated(
    solution: adjustment.BundleSolution, observed: matching.Observations, inlier_mask: np.ndarray, distance_m: float
) -> np.ndarray:
    """Return the points whose inlier observations have a baseline long enough to determine their depth."""
    low, high = np.full((len(solution.points), 2), np.inf), np.full((len(solution.points), 2), -np.inf)
    np.minimum.at(low, observed.points[inlier_mask], solution.poses.positions[observed.photos[inlier_mask], :2])
    np.maximum.at(high, observed.points[inlier_mask], solution.poses.positions[observed.photos[inlier_mask], :2])
    return solution.points[(high - low).max(axis=1) > _MIN_PARALLAX * distance_m]


def _build_layout(
    photos: list[FlightPhoto],
    poses: CameraPoses,
    points: np.ndarray,
    distance_m: float,
    settings: SurveySettings,
    check: Callable[[], None],
) -> tuple[list[float], tuple[int, int], FlightLayout]:
    """Return the transform, size and layout of a grid at the photos' resolution that covers them all.

    The grid's axes follow the photos' edges, not north. Models score crowns lower in imagery that is resampled at an
    angle: a diagonal flight on a north-up grid lost a third of the trees that its photos show.
    """
    gsd_m = distance_m / float(np.median([photo.camera.focal_px or 0 for photo in photos]))
    headings = np.arctan2(poses.attitudes[:, 1, 0], poses.attitudes[:, 0, 0])
    angle = np.angle(np.exp(4j * headings).sum()) / 4  # the mean heading, modulo a quarter turn
    cos, sin = math.cos(angle), math.sin(angle)
    to_grid = np.array([[-sin, cos, 0], [-cos, -sin, 0], [0, 0, 1]]) / gsd_m  # from north, east and down
    positions, points, distance = poses.positions @ to_grid.T, points @ to_grid.T, distance_m / gsd_m
    to_world = to_grid @ poses.attitudes @ np.array([photo.to_rays for photo in photos])
    corners = to_world @ np.array([[0, 1, 1, 0], [0, 0, 1, 1], [1, 1, 1, 1]])
    max_depths = np.maximum(np.percentile(points[:, 2], 98) - positions[:, 2], distance / 2)
    footprints = positions[:, :2, None] + corners[:, :2] / corners[:, 2:] * max_depths[:, None, None]
    boxes = np.hstack([footprints.min(axis=2), footprints.max(axis=2)])
    origin = np.array([*boxes[:, :2].min(axis=0), 0])
    width, height = np.ceil(boxes[:, 2:].max(axis=0) - origin[:2]).astype(int).tolist()
    check_size(width, height, settings.max_mosaic_pixels, "CROWNCOUNT_MAX_MOSAIC_PIXELS")

    positions, points, boxes = positions - origin, points - origin, boxes - np.tile(origin[:2], 2)
    to_photo = np.linalg.inv(to_world)
    cameras = np.concatenate([to_photo, -to_photo @ positions[..., None]], axis=2)
    step = float(np.median([max(photo.camera.size) for photo in photos])) / _THUMBNAIL_PX
    views = [
        canopy.PhotoProjection(*parts)
        for parts in zip(cameras, positions, boxes, (photo.thumbnail for photo in photos), strict=True)
    ]
    depths = canopy.estimate_depth_map(views, points, (width, height), distance, check)
    owners = seams.assign_photos(views, depths, (width, height), distance, step, check)
    to_east_north = np.linalg.inv(to_grid)[[1, 0], :2]
    transform = np.column_stack([to_east_north, to_east_north @ origin[:2]]).ravel().tolist()
    indexes, gains = (
        np.array([photo.index for photo in photos]),
        exposure.estimate_gains(views, depths, (width, height)),
    )
    return transform, (width, height), FlightLayout(indexes, cameras, depths, owners, gains)


def _get_depth_percentiles(layout: FlightLayout) -> np.ndarray:
    """Return the 5th, 25th and 95th percentiles of the depth of the imaged canopy."""
    imaged = cv2.resize((layout.owners >= 0).view(np.uint8), layout.depths.shape[::-1]) > 0
    return np.percentile(layout.depths[imaged], (5, 25, 95))


def _is_rotated(camera: Camera, attitude: np.ndarray) -> bool:
    if camera.heading_deg is None:
        return False
    return bool(attitude[:, 0] @ camera.attitude[:, 0] < math.cos(math.radians(_ROTATED_DEG)))
