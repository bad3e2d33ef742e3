"""When Flower moves, these name what fedsim must follow."""

import ast
import functools
import inspect

import pytest

from fedsim.flower import private
from tests.helpers import ROOT

# The modules that Flower's API reference covers.
PUBLIC = {
    *("flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy"),
    *("flwr.client.mod", "flwr.common", "flwr.server", "flwr.server.strategy", "flwr.server.workflow"),
}


@pytest.mark.parametrize("name", private.PARTS)
def test_flower_still_has(name):
    part = getattr(private, name)
    takes = inspect.signature(part).parameters if private.PARTS[name].has and callable(part) else ()
    for detail in set(private.PARTS[name].has) - set(takes):
        assert functools.reduce(lambda owner, each: getattr(owner, each, None), detail.split("."), part), (
            detail
        )


def test_no_other_module_reaches_into_flower():
    imported = {
        (module, str(file.relative_to(ROOT)))
        for package in ("fedsim", "attacks", "defenses", "strategies", "experiments", "benchmarks")
        for file in (ROOT / package).rglob("*.py")
        for node in ast.walk(ast.parse(file.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for module in (
            [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
        )
        if module.startswith("flwr")
    }
    assert imported
    assert not {each for each in imported if each[0] not in PUBLIC}
