"""constraints.txt must pin every package in the images."""

import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.images import ROOT


def test_every_dependency_of_the_images_is_pinned_to_a_version_that_it_allows():
    lines = [line for line in (ROOT / "constraints.txt").read_text().splitlines() if not line.startswith("#")]
    pins = dict(line.split("==") for line in lines)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = [project["project"]["optional-dependencies"][name] for name in ("gpu", "train", "loadtest")]
    for requirements in (project["project"]["dependencies"], *extras, project["dependency-groups"]["image"]):
        for requirement in map(Requirement, requirements):
            pin = pins.get(canonicalize_name(requirement.name))
            assert pin and pin in requirement.specifier, f"{requirement}: run the command at the top of constraints.txt"
