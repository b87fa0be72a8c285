"""Parsing, documenting and validating the query parameters and form fields of requests."""

from collections.abc import Collection, Iterable
from typing import Any, get_args, get_origin

from fastapi import Request
from fastapi.dependencies.utils import get_flat_params
from fastapi.params import Cookie, Header, Path
from fastapi.routing import APIRoute
from starlette.datastructures import QueryParams

from crowncount.errors import BadInput
from crowncount.survey.options import Options

MAX_OPTION_BYTES = 8192
FormFields = Iterable[tuple[str, bytes]]


def parse_query[Query: Options](schema: type[Query], query_string: bytes, form_fields: FormFields = ()) -> Query:
    """Validate a request's query parameters and text form fields together against `schema`."""
    pairs = QueryParams(query_string).multi_items()
    pairs += [(name, value[:MAX_OPTION_BYTES].decode(errors="replace")) for name, value in form_fields]
    list_names = [name for name, field in schema.model_fields.items() if _is_list(field.annotation)]
    return schema.parse(_collect_values(pairs, list_names))


def describe_query(schema: type[Options], exclude: Collection[str] = ()) -> list[dict[str, Any]]:
    """Return the OpenAPI parameters of a route that calls `parse_query` with `schema`."""
    return [
        {"name": name, "in": "query", "description": field["description"], "schema": field.get("anyOf", [field])[0]}
        for name, field in schema.model_json_schema()["properties"].items()
        if name not in exclude
    ]


async def reject_unknown_parameters(request: Request) -> None:
    """A dependency that rejects the undeclared or conflicting query parameters which FastAPI would ignore."""
    if not request.scope["query_string"]:
        return
    declared = _get_declared_parameters(request.scope["route"])
    for name in request.query_params:
        if name not in declared:
            hint = f"The options are {', '.join(declared)}." if declared else "This route takes none."
            raise BadInput(f"There is no option '{name[:100]}'. {hint}", parameter=name[:100])
    _collect_values(request.query_params.multi_items(), [name for name, is_list in declared.items() if is_list])


def _collect_values(pairs: Iterable[tuple[str, str]], list_names: Collection[str]) -> dict[str, Any]:
    """Group values by name. Raises BadInput if a name that is not in `list_names` has two different values."""
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in list_names:
            values.setdefault(name, []).append(value)
        elif values.setdefault(name, value) != value:
            raise BadInput(f"The option '{name[:100]}' is given twice, with different values.", parameter=name[:100])
    return values


def _get_declared_parameters(route: APIRoute) -> dict[str, bool]:
    """Map each query parameter in the route's signature or its `openapi_extra` to whether it is a list."""
    other_locations = Path, Header, Cookie  # the fields of a query model are not marked as Query
    fields = [field for field in get_flat_params(route.dependant) if not isinstance(field.field_info, other_locations)]
    extra = [parameter for parameter in (route.openapi_extra or {}).get("parameters", ()) if parameter["in"] == "query"]
    return {field.alias: _is_list(field.field_info.annotation) for field in fields} | {
        parameter["name"]: parameter["schema"].get("type") == "array" for parameter in extra
    }


def _is_list(annotation: Any) -> bool:
    return get_origin(annotation) is list or any(map(_is_list, get_args(annotation)))
