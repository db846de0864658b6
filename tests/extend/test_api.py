"""Every name that plugins build on is documented."""

from pathlib import Path

import griffe
import pytest

import upix


@pytest.fixture(scope="module")
def package():
    extensions = griffe.load_extensions("griffe_sphinx")
    root = Path(upix.__file__).parents[1]
    return griffe.load("upix", search_paths=[root], extensions=extensions, allow_inspection=False)


@pytest.mark.parametrize("module", ["api", "analysis"])
def test_public_names_have_docstrings(package, module):
    objects = [package[module][name].final_target for name in package[module].exports]
    objects += [
        member
        for owner in objects
        if owner.is_class
        for name, member in owner.members.items()
        if not name.startswith("_")
        and (member.is_function or "property" in member.labels)
        and not any(name in base.members for base in owner.resolved_bases)
    ]
    assert not [item.path for item in objects if not item.docstring]
