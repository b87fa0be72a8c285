"""The parameters of detection requests and jobs. Each field is accepted as a query parameter or as a form field."""

from typing import Annotated

from pydantic import Field

from crowncount.survey.options import FormatName, Options

Id = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
_Url = Annotated[str, Field(min_length=1, max_length=4000)]


class DetectQuery(Options, frozen=True):
    model: Annotated[
        str | None, Field(description="A name or a NAME@VERSION from /v1/models. Default: the first listed there.")
    ] = None
    format: Annotated[FormatName, Field(description="The format of the result.")] = "json"

    def to_options(self) -> Options:
        return Options(**self.model_dump(include=set(Options.model_fields)))


class JobQuery(DetectQuery, frozen=True):
    name: Annotated[str | None, Field(max_length=200, description="Default: the name of the first image.")] = None
    source: Annotated[
        list[_Url] | None,
        Field(description="The s3:// or https:// URL of an image to read in place, instead of a file."),
    ] = None
    object: Annotated[list[_Url] | None, Field(description="A `source`, as a key in the service's own bucket.")] = None
    plots: Annotated[_Url | None, Field(description="The URL of the plots, instead of a file.")] = None
    heights: Annotated[_Url | None, Field(description="The URL of a canopy height model, instead of a file.")] = None
    output: Annotated[
        _Url | None,
        Field(description="An s3://BUCKET/PREFIX/ to write the result under. `format` then defaults to parquet."),
    ] = None
    upload: Annotated[list[str] | None, Field(description="The id of a resumable upload, instead of a file.")] = None
    as_one: Annotated[bool, Field(description="Count a mosaic's tiles, or a flight's photos, as one site.")] = False
    metadata: Annotated[str, Field(max_length=2000, description="A JSON object of strings, stored with the job.")] = (
        "{}"
    )
    webhook: Annotated[str | None, Field(max_length=2000, description="A URL to call when the job ends.")] = None
    model_of: Annotated[Id | None, Field(description="A job whose adapted model to use, instead of `model`.")] = None
