"""Safe YAML, read the way people mean it."""

import re
from typing import Any, ClassVar

import yaml

from fedsim.base.errors import InputError

MAX_VALUES = 1_000_000
_NUMBER_TAGS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float")
_REPLACED_TAGS = (*_NUMBER_TAGS, "tag:yaml.org,2002:timestamp")


class _Loader(yaml.SafeLoader):
    """Numbers follow YAML 1.2: `1e-6` is one, `8:1:1` is not base 60 and `010` is not octal."""

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in resolvers if tag not in _REPLACED_TAGS]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"the key '{key.value}' is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
                # Keys are names: a client may be called `no` or `2024`.
                key.tag = "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(_NUMBER_TAGS[0], re.compile(r"^[-+]?\d[\d_]*$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    _NUMBER_TAGS[1],
    re.compile(r"^(?:[-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|[-+]?\.inf|\.nan)$"),
    list("-+0123456789."),
)
_Loader.add_constructor(_NUMBER_TAGS[0], lambda _, node: int(node.value.replace("_", "")))


class _Dumper(yaml.SafeDumper):
    """Quotes every string that `_Loader` would take for something else."""

    yaml_implicit_resolvers: ClassVar = _Loader.yaml_implicit_resolvers  # type: ignore[misc]


def parse_yaml(text: str, origin: str) -> Any:
    try:
        value = yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{origin}{line}: not valid YAML: {error.problem}.{hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{origin}: not valid YAML: {error}") from None
    except RecursionError:
        raise InputError(f"{origin}: the YAML is nested too deeply.") from None
    _refuse_endless_aliases(value, origin)
    return value


def dump_yaml(value: object) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _refuse_endless_aliases(value: object, origin: str) -> None:
    pending, count = [value], 0
    while pending:
        item = pending.pop()
        if isinstance(item, dict | list):
            count += len(item)
            if count > MAX_VALUES:
                raise InputError(f"{origin}: with its aliases the YAML holds over {MAX_VALUES:,} values.")
            pending.extend(item.values() if isinstance(item, dict) else item)
