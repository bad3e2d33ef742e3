"""What `fedsim list` shows."""

import inspect
import json

from pydantic import BaseModel
from rich.table import Table

from fedsim.attack.base import Attack
from fedsim.base import terminal
from fedsim.base.errors import InputError
from fedsim.base.plugins import Kind, find, installed_names
from fedsim.base.terminal import plain
from fedsim.config.loading import read_settings
from fedsim.defense.base import Defense
from fedsim.study.loading import shipped_studies


def show_catalogue() -> None:
    kinds: dict[Kind, type] = {"attack": Attack, "defense": Defense}
    for kind, base in kinds.items():
        table = Table(title=f"{kind.capitalize()}s", show_lines=True)
        table.add_column("Name", no_wrap=True)
        table.add_column("What it does")
        table.add_column("Options and defaults", overflow="fold")
        for name in installed_names(kind):
            table.add_row(*map(plain, (name, *_describe(kind, name, base))))
        terminal.out.print(table)
    table = Table("Name", "What it asks", title="Studies", show_lines=True)
    for name, path in shipped_studies().items():
        table.add_row(plain(name), plain(read_settings(path)["question"]))
    terminal.out.print(table)


def _describe(kind: Kind, name: str, base: type) -> tuple[str, str]:
    try:
        found = find(kind, name, base)
    except InputError as error:
        return str(error), ""
    summary = inspect.cleandoc(found.__doc__ or "").partition("\n\n")[0].replace("\n", " ")
    fields = found.model_fields if inspect.isclass(found) and issubclass(found, BaseModel) else {}
    defaults = {
        option: "(required)"
        if field.is_required()
        else json.dumps(field.get_default(call_default_factory=True), default=str)
        for option, field in fields.items()
    }
    return summary, "\n".join(f"{option}: {default}" for option, default in defaults.items())
