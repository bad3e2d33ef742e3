import ast

import pytest

import fedsim
from docs import build_reference as reference


def test_the_reference_is_current_and_has_every_name():
    page = reference.PAGE.read_text(encoding="utf-8")
    assert page == reference.page(), "Run python docs/build_reference.py"
    assert [name for name in fedsim.__all__ if f"\n### {name}\n" not in page] == []


@pytest.mark.parametrize("name", fedsim.__all__)
def test_a_public_name_has_a_docstring_with_its_arguments(name):
    _, node, docstring = reference.definition("fedsim", name)
    assert docstring
    described = {argument for names, _ in reference.described(docstring) for argument in names}
    # These take no arguments. Their annotations say what a subclass, or transformers, provides.
    # The keys of a Config have a page of their own.
    exempt = ("Config", "Family", "Model", "Tokenizer")
    assert name in exempt or set(reference.arguments(node)) <= described


def test_plug_ins_import_nothing_internal_for_their_types_either():
    """lint-imports passes over imports under TYPE_CHECKING."""
    for package in ("attacks", "defenses"):
        for path in (reference.ROOT / package).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_bytes())):
                if isinstance(node, ast.ImportFrom) and node.module.startswith("fedsim"):
                    assert node.module == "fedsim", path
                    assert {alias.name for alias in node.names} <= set(fedsim.__all__), path
