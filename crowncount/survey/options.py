"""The detection options.

Each field of `Options` becomes a command-line flag, a query parameter, a form field and a Python keyword argument.
"""

from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, SecretStr, ValidationError

from crowncount.engines.settings import EngineSettings
from crowncount.errors import BadInput

MAX_SCALE = 16
MIN_SPACING_M, MAX_SPACING_M = 0.7, 30
FormatName = Literal["json", "geojson", "gpkg", "csv", "plots_csv", "jpeg", "html", "kml", "kmz", "parquet", "fgb"]


class Options(BaseModel, extra="forbid", frozen=True, allow_inf_nan=False):
    confidence: Annotated[
        float | None,
        Field(ge=0, le=1, description="The lowest score that counts as a tree. Default: the model's for this image."),
    ] = None
    iou: Annotated[
        float | None, Field(ge=0, le=1, description="Boxes that overlap by more are one tree. Default: the model's.")
    ] = None
    gsd_m: Annotated[
        float | None, Field(ge=1e-4, le=100, description="Metres of ground per pixel. Default: read from the image.")
    ] = None
    crown_px: Annotated[
        float | None,
        Field(ge=2, le=100_000, description="A typical crown's width in pixels, where the resolution is not known."),
    ] = None
    scale: Annotated[
        float | None,
        Field(ge=1e-3, le=MAX_SCALE, description="Model pixels per image pixel, instead of the computed scale."),
    ] = None
    canopy_height_m: Annotated[
        float | None,
        Field(ge=-1000, le=1000, description="For drone photos: how far the canopy is above the take-off point."),
    ] = None
    heading_deg: Annotated[
        float | None,
        Field(ge=-360, le=360, description="For drone photos: where the photo's top points, clockwise from north."),
    ] = None
    bands: Annotated[
        str | None,
        Field(
            pattern=r"^ *[1-9][0-9]{0,3} *(, *[1-9][0-9]{0,3} *){2}$",
            description="For multispectral rasters: the red, green and blue bands, as in 3,2,1.",
        ),
    ] = None
    heights_unit: Annotated[
        Literal["m", "dm", "cm", "mm", "ft"] | None,
        Field(description="The unit of the canopy height model's values. Default: the file's own, or else metres."),
    ] = None
    min_height_m: Annotated[
        float | None, Field(ge=0, le=130, description="With a canopy height model: lower crowns are not trees.")
    ] = None
    within_plots: Annotated[bool, Field(description="Read and count only the ground inside the plots.")] = False
    vigour: Annotated[
        bool, Field(description="Measure crown areas and vigour in a photo too, which takes a second decoding.")
    ] = False
    gaps: Annotated[bool, Field(description="Find the planting pattern, and its empty positions.")] = False
    row_spacing_m: Annotated[
        float | None,
        Field(
            ge=MIN_SPACING_M, le=MAX_SPACING_M, description="For gaps: the distance between rows. Default: measured."
        ),
    ] = None
    tree_spacing_m: Annotated[
        float | None,
        Field(ge=MIN_SPACING_M, le=MAX_SPACING_M, description="For gaps: the planting distance within a row."),
    ] = None

    @classmethod
    def parse(cls, values: Mapping[str, object]) -> Self:
        """Validate `values`. Raises BadInput with the first invalid option as its `parameter`."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            first_error = error.errors()[0]
            name = str(first_error["loc"][0])[:100]
            if first_error["type"] == "extra_forbidden":
                message = f"There is no option '{name}'. The options are {', '.join(cls.model_fields)}."
            else:
                message = f"The option {name}={str(first_error['input'])[:200]} is not valid: {first_error['msg']}."
            raise BadInput(message, parameter=name) from None


class SurveySettings(EngineSettings):
    max_pixels: int = Field(250_000_000, ge=1)  # of an image that is held in memory
    max_mosaic_pixels: int = Field(100_000_000_000, ge=1)  # of a TIFF that is read from disk by windows
    s3_endpoint: str | None = Field(None, pattern=r"^https?://")
    s3_region: str | None = None
    s3_access_key_id: str | None = None
    s3_secret_access_key: SecretStr | None = None
