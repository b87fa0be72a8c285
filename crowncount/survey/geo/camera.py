"""Reads the position, attitude and focal length of a photo's camera from its EXIF and XMP metadata."""

import math
import re
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base

from crowncount.engines.pixels import ExifOrientation

_FILM_DIAGONAL_MM = math.hypot(36, 24)
_MM_PER_UNIT = {2: 25.4, 3: 10, 4: 1}
_SENSOR_ASPECT_RATIOS = (16 / 13, 4 / 3, 3 / 2, 16 / 9)
_FIRMWARE_WORDS = {"firmware", "version", "build", "release"}
_DECIMAL = r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?"
_AXES = {"roll": (1.0, 0, 0), "pitch": (0, 1.0, 0), "yaw": (0, 0, 1.0)}


@dataclass(frozen=True)
class Camera:
    """A photo's camera. A field is None if the metadata does not record it."""

    size: tuple[int, int]  # as stored
    orientation: ExifOrientation
    height_m: float | None  # above take-off
    focal_px: float | None
    lonlat: tuple[float, float] | None
    heading_deg: float | None  # clockwise from north
    tilt_rotation: np.ndarray | None  # the rotation from nadir, applied before the heading
    resized: bool
    edited: bool  # saved by an image editor, which may have rotated it after the heading was recorded
    is_visible_light: bool  # False for a thermal camera, or one band of a multispectral camera

    @classmethod
    def read(
        cls, exif: Image.Exif, packet: bytes, size: tuple[int, int], orientation: ExifOrientation
    ) -> Camera | None:
        """Return the camera, or None if the metadata has no height, position or angle."""
        tags, xmp = exif.get_ifd(IFD.Exif), packet.decode(errors="replace")
        height_m = _find_xmp_number(xmp, ":RelativeAltitude", ":AboveGroundAltitude")
        lonlat = _read_lonlat(exif.get_ifd(IFD.GPSInfo), xmp)
        heading_deg, tilt = _read_angles(xmp, str(exif.get(Base.Make, "")).lower())
        if height_m is None and lonlat is None and tilt is None:
            return None
        exif_size = _parse_positive(tags.get(Base.ExifImageWidth)), _parse_positive(tags.get(Base.ExifImageHeight))
        capture_size = exif_size if all(exif_size) else size
        edited = _is_edited(exif, xmp) or (capture_size[0] > capture_size[1]) != (size[0] > size[1])
        unmodified = exif_size == size and not edited
        focal_px = None
        if _is_whole_frame(tags, xmp, size, capture_size, unmodified):
            focal_px = _read_focal_px(tags, xmp, size, capture_size)
        resized, is_visible = max(size) != max(capture_size), _is_visible_light(exif, xmp)
        return cls(size, orientation, height_m, focal_px, lonlat, heading_deg, tilt, resized, edited, is_visible)

    @property
    def attitude(self) -> np.ndarray:
        """The rotation from the stored photo's axes (top, right, optical axis) to north, east and down.

        Angles that are not recorded default to a nadir view with north at the top.
        """
        tilt = np.eye(3) if self.tilt_rotation is None else self.tilt_rotation
        return get_rotation_matrix("yaw", self.heading_deg or 0) @ tilt


def get_rotation_matrix(axis: str, degrees: float) -> np.ndarray:
    return cv2.Rodrigues(np.multiply(_AXES[axis], math.radians(degrees)))[0]


def get_tilt_deg(attitude: np.ndarray) -> float:
    """Return the angle between the optical axis and the vertical."""
    return math.degrees(math.acos(np.clip(attitude[2, 2], -1, 1)))


def get_ray_homography(size: tuple[int, int], focal_px: float) -> np.ndarray:
    """Return the homography from stored pixels to rays in the camera's axes: top, right and optical axis."""
    return np.array([[0, -1, size[1] / 2], [1, 0, -size[0] / 2], [0, 0, focal_px]]) / focal_px


def _read_angles(xmp: str, make: str) -> tuple[float | None, np.ndarray | None]:
    """Return the heading and the tilt rotation. Nadir is a gimbal pitch of -90, or a `Camera:Pitch` of 0."""
    yaw, pitch, roll = (
        _find_xmp_number(xmp, f":Gimbal{angle}Degree", f"drone-parrot:Camera{angle}Degree")
        for angle in ("Yaw", "Pitch", "Roll")
    )
    gimbal = pitch is not None and any((yaw, pitch, roll))  # a DJI Mini always writes 0 for all three
    if not gimbal:
        yaw, pitch, roll = (_find_xmp_number(xmp, f"Camera:{angle}") for angle in ("Yaw", "Pitch", "Roll"))
    if yaw is None:
        yaw = _find_xmp_number(xmp, ":FlightYawDegree")
    if pitch is None:
        return yaw, None
    if roll and make.startswith("sensefly"):
        roll = -roll
    tilt_rotation = get_rotation_matrix("pitch", pitch) @ get_rotation_matrix("roll", roll or 0)
    if gimbal or make.startswith(("dji", "hasselblad")):
        tilt_rotation = tilt_rotation @ get_rotation_matrix("pitch", 90)
    return yaw, tilt_rotation


def _is_visible_light(exif: Image.Exif, xmp: str) -> bool:
    """Return False if the tags name a thermal sensor, an infrared band or a multispectral camera."""
    sensor = f"{_find_xmp_text(xmp, ':ImageSource')} {_find_xmp_text(xmp, ':BandName')} {exif.get(Base.Make)}"
    return not re.search(r"infra|thermal|flir|\bir(camera)?\b|\bms_|[lm]wir|\bnir\b|red ?edge", sensor, re.IGNORECASE)


def _is_edited(exif: Image.Exif, xmp: str) -> bool:
    """Return whether the software tags name a program other than the camera's firmware."""

    def extract_words(text: object) -> set[str]:
        return set(re.findall(r"[^\W\d_]{4,}", str(text or "").lower()))

    programs = extract_words(exif.get(Base.Software)) | extract_words(_find_xmp_text(xmp, ":CreatorTool"))
    return bool(programs - extract_words(exif.get(Base.Make)) - extract_words(exif.get(Base.Model)) - _FIRMWARE_WORDS)


def _is_whole_frame(
    tags: dict[int, Any], xmp: str, size: tuple[int, int], capture_size: tuple[float, float], unmodified: bool
) -> bool:
    """Return whether the photo covers the field of view of its focal length: it is neither cropped nor zoomed."""
    if (_find_xmp_text(xmp, ":HasCrop") or "").lower() == "true" or _parse_positive(
        tags.get(Base.DigitalZoomRatio)
    ) > 1.01:
        return False
    aspect_ratio = max(size) / min(size)
    if not math.isclose(aspect_ratio, max(capture_size) / min(capture_size), rel_tol=0.01):
        return False
    return unmodified or any(math.isclose(aspect_ratio, aspect, rel_tol=0.01) for aspect in _SENSOR_ASPECT_RATIOS)


def _read_focal_px(
    tags: dict[int, Any], xmp: str, size: tuple[int, int], capture_size: tuple[float, float]
) -> float | None:
    """Return the focal length in stored pixels, allowing for a photo that was resized after capture."""
    long, short = max(size), min(size)
    if equivalent_mm := _parse_positive(tags.get(Base.FocalLengthIn35mmFilm)):
        # The equivalent is that of the whole sensor, and a 16:9 photo is a crop of one that is usually 4:3.
        nominal = equivalent_mm * math.hypot(long, short if long / short < 1.55 else long * 3 / 4) / _FILM_DIAGONAL_MM
    else:
        unit_mm = _MM_PER_UNIT.get(tags.get(Base.FocalPlaneResolutionUnit, 2), math.inf)
        px_per_mm = _parse_positive(tags.get(Base.FocalPlaneXResolution)) / unit_mm * long / max(capture_size)
        nominal = _parse_positive(tags.get(Base.FocalLength)) * px_per_mm
    calibrated = _parse_positive(_find_xmp_number(xmp, ":CalibratedFocalLength")) * long / max(capture_size)
    # An editor that resizes a photo may record the new size, and leave the calibration as it was.
    if calibrated and (not nominal or math.isclose(calibrated, nominal, rel_tol=0.1)):
        return calibrated
    return nominal or None


def _read_lonlat(gps: dict[int, Any], xmp: str) -> tuple[float, float] | None:
    lon = _parse_degrees(gps.get(GPS.GPSLongitude), gps.get(GPS.GPSLongitudeRef), {"E": 1, "W": -1})
    lat = _parse_degrees(gps.get(GPS.GPSLatitude), gps.get(GPS.GPSLatitudeRef), {"N": 1, "S": -1})
    if lon is None or lat is None:
        lon = _find_xmp_number(xmp, "drone-dji:Longitude", "drone-dji:GpsLongitude", "drone-dji:GpsLongtitude")
        lat = _find_xmp_number(xmp, "drone-dji:Latitude", "drone-dji:GpsLatitude")
    if lon is None or lat is None or (lon, lat) == (0, 0):  # (0, 0) means that there was no GPS fix
        return None
    return (lon, lat) if abs(lon) <= 180 and abs(lat) <= 90 else None


def _parse_degrees(parts: Any, hemisphere: Any, signs: dict[str, int]) -> float | None:
    try:
        degrees, minutes, seconds = map(float, parts)
        return signs[hemisphere.strip("\0 ").upper()] * (degrees + minutes / 60 + seconds / 3600)
    except AttributeError, KeyError, TypeError, ValueError:
        return None


def _find_xmp_text(xmp: str, name: str) -> str | None:
    """Return a property's text. A regular expression is used because cameras write XMP that is not well-formed."""
    separator = r"""\s*(?:=\s*["']|>(?:\s*<rdf:Seq>\s*<rdf:li>)?)"""
    match = re.search(name + separator + r"""([^"'<]{0,100})["'<]""", xmp, re.IGNORECASE)
    return match[1].strip() if match else None


def _find_xmp_number(xmp: str, *names: str) -> float | None:
    """Return the first of the properties `names` that is a number, such as +40.00, 4e1, 40,0, 4000/100 or 40 m."""
    for name in names:
        text = (_find_xmp_text(xmp, name) or "").lower()
        if match := re.fullmatch(rf"({_DECIMAL})(?:\s*/\s*({_DECIMAL}))?\s*m?", text):
            numerator, denominator = (float(part.replace(",", ".")) for part in match.groups("1"))
            if abs(numerator) < 1e5 * abs(denominator):
                return numerator / denominator
    return None


def _parse_positive(value: Any) -> float:
    """Return `value` as a positive number, or 0 if it is missing or malformed."""
    try:
        return float(value) if 0 < float(value) < math.inf else 0
    except TypeError, ValueError:
        return 0
