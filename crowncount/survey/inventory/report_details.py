"""What a report says about itself: its title, client, author, date and logo."""

import base64
import io
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Self

from lxml import etree
from PIL import Image, ImageOps
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError

from crowncount.errors import BadInput
from crowncount.names import normalize_name

MAX_LOGO_BYTES, _MAX_LOGO_PIXELS, _LOGO_SIZE_PX = 5_000_000, 40_000_000, (900, 300)
_LOGO_REQUIREMENT = f"it must be a PNG, JPEG, WebP, GIF or SVG image of up to {MAX_LOGO_BYTES // 10**6} MB"


def _normalize_logo(url: str) -> str:
    """Validate the image in a base64 data URL, and return a data URL of it at no more than its printed size."""
    try:
        content = base64.b64decode(url.partition(";base64,")[2], validate=True)
        if not 0 < len(content) <= MAX_LOGO_BYTES:
            raise ValueError(len(content))
        if content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):  # an SVG in an <img> can run and fetch nothing
            if etree.QName(etree.fromstring(content, etree.XMLParser(resolve_entities=False))).localname != "svg":
                raise ValueError(content[:20])
            return _encode_data_url("image/svg+xml", content)
        image = Image.open(io.BytesIO(content), formats=("PNG", "JPEG", "WEBP", "GIF"))
        if image.width * image.height > _MAX_LOGO_PIXELS:
            raise ValueError(image.size)
        logo = ImageOps.exif_transpose(image).convert("RGBA")
    # Ultralytics patches Image.open to import a HEIF plugin whenever it fails, which raises ImportError.
    except (ValueError, OSError, SyntaxError, ImportError, Image.DecompressionBombError) as error:
        raise ValueError(_LOGO_REQUIREMENT) from error
    logo.thumbnail(_LOGO_SIZE_PX)
    logo.save(output := io.BytesIO(), "PNG")
    return _encode_data_url("image/png", output.getvalue())


def _encode_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


_Line = Annotated[str, Field(max_length=200), AfterValidator(normalize_name)]


def _parse_date(value: object) -> object:
    """Parse ISO 8601 only: pydantic alone would read a number as seconds since 1970."""
    try:
        return date.fromisoformat(value) if isinstance(value, str) else value
    except ValueError:
        raise ValueError("it must be a date in the format YYYY-MM-DD") from None


class ReportOptions(BaseModel, extra="forbid", use_attribute_docstrings=True):
    title: _Line | None = None
    """Default: "Tree survey" and the survey's name."""
    client: _Line | None = None
    author: _Line | None = None
    survey_date: Annotated[date, BeforeValidator(_parse_date)] | None = None
    """The day of the flight. Without it, the report gives the day on which the trees were counted."""


class ReportDetails(ReportOptions):
    logo: Annotated[str, AfterValidator(_normalize_logo)] | None = None  # as a data URL
    name: str | None = None  # of the survey; the default is the name of its image
    counted_on: date | None = None

    def with_options(self, logo: str | Path | None = None, **options: Any) -> Self:
        """Return a copy with the options that are not None. `logo` is the path of an image file."""
        if logo is not None:
            try:
                with Path(logo).open("rb") as file:
                    options["logo"] = _encode_data_url("", file.read(MAX_LOGO_BYTES + 1))
            except OSError as error:
                raise BadInput(f"Cannot read `logo` {logo}: {error.strerror}.") from error
        try:
            parsed = ReportDetails(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            reason = "write it as YYYY-MM-DD" if first["type"].startswith("date") else first["msg"]
            name = str(first["loc"][0])
            raise BadInput(f"`{name}` is not valid: {reason.removeprefix('Value error, ')}.", parameter=name) from None
        return self.model_copy(update=parsed.model_dump(exclude_unset=True))
