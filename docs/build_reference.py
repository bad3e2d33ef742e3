"""Writes docs/reference.md from the docstrings of fedsim's public names: python docs/build_reference.py"""

import ast
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import fedsim

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference.md"
INTRODUCTION = """# Python reference

Import these from `fedsim`. Other modules may change between releases. `python docs/build_reference.py` writes
this page from the docstrings, which say more."""
# Each section's title, and the layers of fedsim whose names it holds.
SECTIONS = {
    "Runs and deployment": ("workflow", "foreign", "config", "flower", "planning"),
    "Attacks": ("attack",),
    "Defenses": ("defense", "store", "fisher"),
    "Records, models and training": ("data", "models", "training"),
    "Errors, tensors and randomness": ("base",),
}
# Their members are for whoever adds a family or a task, and docs/models.md leads to them.
WITHOUT_METHODS = ("Block", "Family", "Task")


def definition(module: str, name: str) -> tuple[str, ast.stmt, str]:
    """The module that defines `name`, its statement and its docstring. That of an alias follows it."""
    path = ROOT.joinpath(*module.split("."))
    tree = ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes())
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return module, node, ast.get_docstring(node) or ""
    for node, following in pairwise(tree.body):
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return module, node, ast.get_docstring(ast.Module([following], [])) or ""
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    (source,) = (node.module for node in imports if name in [alias.name for alias in node.names])
    return definition(str(source), name)


def methods(node: ast.stmt) -> list[ast.FunctionDef]:
    members = node.body if isinstance(node, ast.ClassDef) else []
    return [member for member in members if isinstance(member, ast.FunctionDef)]


def arguments(node: ast.stmt) -> list[str]:
    """A function's parameters, or a class's fields and the parameters of its `__init__`."""
    if isinstance(node, ast.FunctionDef):
        given = [*node.args.args, node.args.vararg, *node.args.kwonlyargs, node.args.kwarg]
        return [argument.arg for argument in given if argument and argument.arg not in ("self", "cls")]
    if not isinstance(node, ast.ClassDef):
        return []
    if initialisers := [method for method in methods(node) if method.name == "__init__"]:
        return arguments(initialisers[0])
    fields = [ast.unparse(member.target) for member in node.body if isinstance(member, ast.AnnAssign)]
    return [field for field in fields if not field.startswith("_")]


def described(docstring: str) -> list[tuple[list[str], str]]:
    """The entries under Args, Attributes and Raises: the names in each, and what it says of them."""
    entries = re.findall(r"^ {4}(\w+(?:, \w+)*): (.*(?:\n {8}.*)*)", docstring, re.MULTILINE)
    return [(names.split(", "), " ".join(text.split())) for names, text in entries]


def _summary(docstring: str) -> str:
    return " ".join(docstring.partition("\n\n")[0].split())


def _call(function: ast.FunctionDef) -> str:
    is_property = any("property" in ast.unparse(decorator) for decorator in function.decorator_list)
    return function.name if is_property else f"{function.name}({', '.join(arguments(function))})"


def _entry(name: str, node: ast.stmt, docstring: str) -> Iterator[str]:
    yield f"\n### {name}\n\n{_summary(docstring)}"
    items = [f"- `{'`, `'.join(names)}`: {text}" for names, text in described(docstring)]
    for method in [] if name in WITHOUT_METHODS else methods(node):
        if not method.name.startswith("_") and (text := ast.get_docstring(method)):
            items.append(f"- `.{_call(method)}`: {_summary(text)}")
    if items:
        yield "\n" + "\n".join(items)


def page() -> str:
    found = {name: definition("fedsim", name) for name in fedsim.__all__}
    lines = [INTRODUCTION]
    for title, layers in SECTIONS.items():
        lines.append(f"\n## {title}")
        for name, (module, node, docstring) in found.items():
            if module.split(".")[1] in layers:
                lines.extend(_entry(name, node, docstring))
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
