"""Command-line flags that are derived from the detection options."""

import inspect
from collections.abc import Callable
from typing import Annotated

import typer

from crowncount.survey.options import Options


def add_option_flags[Command: Callable[..., None]](command: Command) -> Command:
    """Give a command one flag for each field of `Options`. It receives their values in its `**options`."""
    signature = inspect.signature(command)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    for name, field in Options.model_fields.items():
        flag = typer.Option("--" + name.replace("_", "-"), help=field.description)
        annotation = Annotated[field.annotation, flag]  # type: ignore[name-defined]
        parameters.append(
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)
        )
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return command
