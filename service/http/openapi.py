"""Post-processing of the OpenAPI document, so that client generators can use every operation."""

from typing import Any

from fastapi import FastAPI

from crowncount.service.http.problems import Problem

_BYTES = "application/octet-stream"
_FILE = {"schema": {"type": "string", "format": "binary"}}


def install_openapi(app: FastAPI) -> None:
    generate = app.openapi

    def get_document() -> dict[str, Any]:
        return app.openapi_schema or _patch_document(generate())

    app.openapi = get_document  # type: ignore[method-assign]


def _patch_document(document: dict[str, Any]) -> dict[str, Any]:
    document["components"]["schemas"]["Problem"] = Problem.model_json_schema()
    for path in document["paths"].values():
        for method, operation in path.items():
            for response in operation["responses"].values():
                content = response.pop("content", None)
                if content and method != "head":
                    response["content"] = _describe_content(content, method)
    return document


def _describe_content(content: dict[str, Any], method: str) -> dict[str, Any]:
    """Describe the media types. Downloads list bytes first, because generators use the first type they know."""
    files = [
        media_type
        for media_type in content
        if not (media_type.startswith("text/") or media_type.endswith(("/json", "+json")))
    ]
    described = {_BYTES: _FILE} if files and method == "get" else {}
    for media_type, media in content.items():
        if media_type in files:
            described[media_type] = _FILE
        elif media_type.startswith("text/"):
            described[media_type] = {"schema": {"type": "string"}}
        else:
            described[media_type] = media
    return described
