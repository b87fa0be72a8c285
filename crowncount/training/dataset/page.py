"""Self-contained HTML pages, and the tables that they share with the terminal."""

from collections.abc import Sequence
from typing import NamedTuple

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined


class ReportTable(NamedTuple):
    title: str
    note: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]  # a cell's second line is its interval


def render_page(package: str, template: str, **values: object) -> bytes:
    """Render a template of `package` with autoescaping, because class and file names are user input."""
    loader = ChoiceLoader([PackageLoader(package), PackageLoader("crowncount.training.dataset")])
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    return environment.get_template(template).render(values).encode(errors="replace")
