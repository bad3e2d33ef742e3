"""Finding attacks and defenses by name, the same way for ours and anyone else's."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import pkgutil
import sys
from importlib.metadata import EntryPoint, EntryPoints, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from fedsim.base.errors import InputError, suggest

Kind = Literal["attack", "defense", "study"]


def names_code(reference: str) -> bool:
    """Whether this is `file.py:Name` or `module:Name` rather than the name of something installed."""
    return ":" in reference


def short_name(reference: str) -> str:
    return reference.rpartition(":")[2]


def anchor_reference(reference: str, folder: Path) -> str:
    place, _, attribute = reference.rpartition(":")
    if not place.endswith(".py"):
        return reference
    return f"{(folder / Path(place).expanduser()).resolve()}:{attribute}"


def _entry_points() -> EntryPoints:
    """Installing a package changes its folder's time, so a notebook still finds a new plug-in."""
    return _scan(tuple((place, Path(place).stat().st_mtime_ns) for place in sys.path if Path(place).is_dir()))


@functools.lru_cache(maxsize=1)
def _scan(state: object) -> EntryPoints:
    """Cached by `state`, since a scan reads a file of every installed package."""
    groups = ("fedsim.experiments", "fedsim.attacks", "fedsim.defenses")
    return EntryPoints(point for group in groups for point in entry_points(group=group))


def experiment(part: Literal["app", "studies", "bench"]) -> EntryPoint:
    """A part of the package that wires the framework to its attacks, defenses and strategies."""
    for point in _entry_points().select(group="fedsim.experiments", name=part):
        return point
    raise InputError(f"No package offers the entry point '{part}' of fedsim.experiments. Reinstall fedsim.")


def installed_names(kind: Kind) -> list[str]:
    return sorted({*_modules(kind), *_entry_points().select(group=f"fedsim.{kind}s").names})


def is_shipped(kind: Kind, reference: str) -> bool:
    modules = _modules(kind)
    return reference in modules and modules[reference] is None


def subclasses_in(package: str, base: type) -> dict[str, type]:
    """The subclass of `base` that each public module of a package defines, under the module's name."""
    names = [module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__)]
    return {
        name: _only_subclass(importlib.import_module(f"{package}.{name}"), base)
        for name in names
        if not name.startswith("_")
    }


def find(kind: Kind, reference: str, base: type) -> Any:
    """The object that `reference` names. In a module found by name it is the subclass of `base`."""
    try:
        return _find(kind, reference, base)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"The {kind} '{reference}' failed to load: {type(error).__name__}: {error}"
        ) from error


def _find(kind: Kind, reference: str, base: type) -> Any:
    if names_code(reference):
        place, _, attribute = reference.rpartition(":")
        module = _import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
        if not hasattr(module, attribute):
            public = [name for name, value in vars(module).items() if callable(value) and name[0] != "_"]
            raise InputError(f"{place} has no '{attribute}'. {suggest(attribute, public)}")
        return getattr(module, attribute)
    modules, points = _modules(kind), _entry_points().select(group=f"fedsim.{kind}s", name=reference)
    if reference in modules and points:
        raise InputError(
            f"The name '{reference}' belongs to both a module in {kind}s/ and the entry point "
            f"{points[reference].value}. Name the one that you mean as module:Name."
        )
    if points:
        return points[reference].load()
    if reference not in modules:
        hint = "Add the class, as in file.py:Name." if reference.endswith(".py") else None
        raise InputError(f"Unknown {kind} '{reference}'. {hint or suggest(reference, installed_names(kind))}")
    if file := modules[reference]:
        return _only_subclass(_import_file(file), base)
    module, local = importlib.import_module(f"{kind}s.{reference}"), Path(f"{kind}s", f"{reference}.py")
    if local.is_file() and local.read_bytes() != Path(str(module.__file__)).read_bytes():
        raise InputError(
            f"The name '{reference}' belongs to both {local} and the installed {module.__file__}, which "
            f"differ. Name the one that you mean as {local}:Name or {kind}s.{reference}:Name."
        )
    return _only_subclass(module, base)


def _modules(kind: Kind) -> dict[str, Path | None]:
    """The installed package's modules (None), and files in a folder of its name in the working folder."""
    modules: dict[str, Path | None] = {path.stem: path for path in Path.cwd().glob(f"{kind}s/*.py")}
    package = importlib.import_module(f"{kind}s")
    modules.update({module.name: None for module in pkgutil.iter_modules(package.__path__)})
    return {name: file for name, file in modules.items() if not name.startswith("_")}


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        nearby = [other.name for other in path.parent.glob("*.py")]
        raise InputError(f"There is no file {path}. {suggest(path.name, nearby) if nearby else ''}".strip())
    # The content is in the name, so that a file edited in a notebook loads afresh.
    name = "fedsim_plugin_" + hashlib.sha256(bytes(path.resolve()) + path.read_bytes()).hexdigest()[:16]
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _only_subclass(module: ModuleType, base: type) -> type:
    found = [
        value
        for name, value in inspect.getmembers(module, inspect.isclass)
        if issubclass(value, base)
        and not name.startswith("_")
        and f"{value.__module__}.".startswith(f"{module.__name__}.")
    ]
    if len(found) != 1:
        raise InputError(
            f"{module.__file__} must define exactly one {base.__name__} subclass to be found by name, "
            f"but defines {len(found)}. Name the one that you mean as file.py:Name."
        )
    return found[0]
