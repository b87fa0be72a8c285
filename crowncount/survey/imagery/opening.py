"""Opens an image. The format is detected from the content, and the size is checked before any decoding."""

import io
import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, TiffImagePlugin
from PIL.ExifTags import Base

from crowncount.engines.pixels import ExifOrientation, open_header
from crowncount.engines.runtime import EncodedImage
from crowncount.errors import BadImage, BadInput, CrowncountError, TooLarge, TooLargeForMemory, UnsupportedFormat
from crowncount.survey.geo.camera import Camera
from crowncount.survey.geo.drone import estimate_photo_ground
from crowncount.survey.geo.ground import Ground
from crowncount.survey.imagery.bands import GREYSCALE_WARNING
from crowncount.survey.imagery.gdal_file import RasterFile
from crowncount.survey.imagery.photo import Photo
from crowncount.survey.imagery.raster import TIFF_SIGNATURES, Raster, check_size
from crowncount.survey.imagery.source import ImageSource
from crowncount.survey.options import Options, SurveySettings
from crowncount.survey.remote import RemoteFile, resolve_file

ImageInput = str | Path | bytes | RemoteFile | np.ndarray  # a str is a path or a URL
SUFFIXES = frozenset({".jpg", ".jpeg", ".jfif", ".mpo", ".png", ".webp", ".bmp", ".tif", ".tiff", ".jp2"})
# Unsupported image formats. A directory search reports these files as skipped.
UNSUPPORTED_SUFFIXES = frozenset(
    {".arw", ".cr2", ".cr3", ".dng", ".iiq", ".nef", ".orf", ".raf", ".rw2"}  # cameras' raw files
    | {".avif", ".gif", ".heic", ".heif", ".j2k", ".jpx", ".jxl", ".psd"}
    | {".bil", ".bsq", ".ecw", ".img", ".mbtiles", ".ntf", ".sid", ".vrt"}  # GIS rasters
)
NOT_VISIBLE_WARNING = "The photo is thermal or multispectral, and models trained on colour miss the trees in it."
_JP2_SIGNATURE = b"\0\0\0\x0cjP  \r\n\x87\n"
_WORLD_FILES = {"JPEG": ".jgw", "PNG": ".pgw"}
_MAX_JPEG_SCANS = 100
_TIFF_TAGS = (
    Base.Compression,
    Base.DNGVersion,
    Base.ImageLength,
    Base.NewSubfileType,
    Base.Orientation,
    Base.RowsPerStrip,
    Base.TileWidth,
)

warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # damaged tags are treated as absent


def is_jpeg(image: object) -> bool:
    return isinstance(image, bytes) and image.startswith(b"\xff\xd8\xff")


def is_windowed(head: bytes) -> bool:
    """Return whether the file that starts with `head` (12 bytes or more) is read by windows, not whole."""
    return head.startswith((*TIFF_SIGNATURES, _JP2_SIGNATURE))


def open_image(image: ImageInput, options: Options, settings: SurveySettings) -> ImageSource:
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
            raise BadInput(f"Pixels must be uint8 RGB of shape (height, width, 3), not {image.dtype} {image.shape}.")
        return Photo(np.ascontiguousarray(image), Ground().with_gsd(options.gsd_m), [])
    try:
        return _open_file(resolve_file(image, settings) if isinstance(image, str) else image, options, settings)
    except OSError as error:
        raise BadInput(f"Cannot read the file: {error.strerror}.") from error


def _open_file(file: RasterFile, options: Options, settings: SurveySettings) -> ImageSource:
    format = _detect_format(_read_head(file))
    if format in ("TIFF", "JP2"):
        raster = _open_tiff(file, options) if format == "TIFF" else Raster(file, "JP2OpenJPEG", options)
        try:
            check_size(raster.width, raster.height, settings.max_mosaic_pixels, "CROWNCOUNT_MAX_MOSAIC_PIXELS")
            if isinstance(file, bytes):
                check_size(raster.width, raster.height, settings.max_pixels, error_type=TooLargeForMemory)
        except TooLarge:
            raster.close()
            raise
        return raster

    data = file if isinstance(file, bytes) else file.read_bytes()
    try:
        header = open_header(data, format)
    except Exception as error:  # Pillow reports damage through many types
        raise BadImage(f"The {format} image is damaged or cut short: its header cannot be read.") from error
    check_size(*header.size, settings.max_pixels)
    orientation, camera = _read_metadata(header)
    if format == "JPEG":
        _check_jpeg(data, header)

    georeferenced = (
        isinstance(file, Path) and format in _WORLD_FILES and _has_sidecar_transform(file, _WORLD_FILES[format])
    )
    is_16_bit = format == "PNG" and data[24] == 16
    if georeferenced or is_16_bit or (header.has_transparency_data and format != "BMP"):
        file = file if isinstance(file, Path) else data
        return Raster(file, format, options, ExifOrientation.from_exif(orientation), forward_only=True)
    if options.bands:
        raise BadInput(f"`bands` applies to rasters, and this is an ordinary {format} image.")
    ground = estimate_photo_ground(camera, options) if camera else Ground().with_gsd(options.gsd_m)
    image_warnings = [GREYSCALE_WARNING] if header.mode in ("1", "L") else []
    if camera and not camera.is_visible_light:
        image_warnings.append(NOT_VISIBLE_WARNING)
    return Photo(EncodedImage(data, format, *header.size, header.mode, orientation), ground, image_warnings, camera)


def _has_sidecar_transform(file: Path, world_suffix: str) -> bool:
    suffixes = (world_suffix, f".{file.suffix[1:]}w", ".wld")
    if any(file.with_suffix(variant).exists() for suffix in suffixes for variant in (suffix.lower(), suffix.upper())):
        return True
    sidecar = file.with_name(f"{file.name}.aux.xml")  # QGIS writes one with statistics only
    return sidecar.exists() and b"<GeoTransform>" in sidecar.read_bytes()


def _read_head(file: RasterFile) -> bytes:
    if isinstance(file, bytes):
        return file[:64]
    with file.open("rb") as stream:
        return stream.read(64)


def _detect_format(head: bytes) -> str:
    if not head:
        raise BadImage("The image is empty: it has no bytes.")
    if is_jpeg(head):
        return "JPEG"
    if head.startswith(TIFF_SIGNATURES):
        return "TIFF"
    if head.startswith(_JP2_SIGNATURE):
        return "JP2"
    if head.startswith(b"\x89PNG"):
        return "PNG"
    if head.startswith(b"RIFF") and head[8:12] == b"WEBP":
        return "WEBP"
    if head.startswith(b"BM") and head[6:10] == bytes(4):
        return "BMP"
    kind = "a VRT, which points to other files" if b"<VRTDataset" in head else "not an image in a supported format"
    raise UnsupportedFormat(f"The file is {kind}. Supply a JPEG, PNG, WebP, BMP, JPEG 2000 or (Geo)TIFF.")


def _read_metadata(header: ImageFile.ImageFile) -> tuple[int, Camera | None]:
    """Return the EXIF orientation and the camera. Damaged metadata is treated as absent, as image viewers do."""
    if "exif" not in header.info:
        return 1, None
    try:
        exif = Image.Exif()
        exif.load(header.info["exif"])
        orientation = int(exif[Base.Orientation]) if exif.get(Base.Orientation) in range(1, 9) else 1
        return orientation, Camera.read(
            exif, header.info.get("xmp", b""), header.size, ExifOrientation.from_exif(orientation)
        )
    except Exception:
        return 1, None


def _open_tiff(file: RasterFile, options: Options) -> Raster:
    """Open a TIFF, handling what GDAL does not: the orientation tag, camera raw files and single strips."""
    tags = _read_tiff_tags(file)
    if Base.DNGVersion in tags or tags.get(Base.NewSubfileType) == 1:
        raise UnsupportedFormat("The file is a camera's raw image, or starts with a thumbnail. Supply a JPEG or TIFF.")
    one_strip = Base.TileWidth not in tags and tags.get(Base.RowsPerStrip, 1 << 32) >= tags.get(Base.ImageLength, 0)
    compressed = tags.get(Base.Compression, 1) != 1
    return Raster(
        file, "GTiff", options, ExifOrientation.from_exif(tags.get(Base.Orientation, 1)), one_strip and compressed
    )


def _read_tiff_tags(file: RasterFile) -> dict[int, int]:
    """Return the first image's tags, with 0 for a non-integer value. Damaged tags are left for GDAL to report."""
    with io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream:
        try:
            head = stream.read(16)
            tags = TiffImagePlugin.ImageFileDirectory_v2(head if head.startswith(b"II+") else head[:8])
            stream.seek(tags.next)
            tags.load(stream)
            return {tag: tags[tag] if isinstance(tags[tag], int) else 0 for tag in _TIFF_TAGS if tag in tags}
        except CrowncountError:  # from reading a remote file
            raise
        except Exception:  # Pillow reports damage through many types
            return {}


def _check_jpeg(data: bytes, header: ImageFile.ImageFile) -> None:
    """Raise BadImage for a truncated JPEG, whose missing part a GPU decoder may silently fill with grey."""
    pixels_start = header.fp.tell()  # type: ignore[union-attr]
    if data.rfind(b"\xff\xd9", pixels_start) < 0:
        raise BadImage("The JPEG image is cut short (truncated): it has no end marker.")
    if len(data) - pixels_start < header.width * header.height / 1024:  # every block takes at least one bit
        raise BadImage(
            f"The JPEG image declares {header.width} x {header.height} pixels, and is too short to hold them."
        )
    if header.info.get("progressive") and data.count(b"\xff\xda\x00", pixels_start) > _MAX_JPEG_SCANS:
        raise BadImage(f"The progressive JPEG has over {_MAX_JPEG_SCANS} scans, which no camera or editor writes.")
