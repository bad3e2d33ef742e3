"""Tasks, one a file, found by the file's name. docs/models.md shows how to add one."""

import functools
from typing import Annotated, Any

from pydantic import AfterValidator

from fedsim.base.errors import InputError, suggest
from fedsim.base.plugins import subclasses_in
from fedsim.data.tasks._base import Task, cross_entropy

__all__ = ["Task", "TaskName", "cross_entropy", "find_task", "task_for_head", "tasks"]


@functools.cache
def tasks() -> dict[str, Task]:
    return {name: kind(name) for name, kind in subclasses_in(__name__, Task).items()}


def find_task(name: str) -> Task:
    if name not in tasks():
        raise InputError(f"there is no task '{name}'. {suggest(name, tasks())}")
    return tasks()[name]


def task_for_head(architecture: str, config: Any) -> Task | None:
    """The task that a model of this transformers class and config is trained for."""
    return next((task for task in tasks().values() if task.has_head(architecture, config)), None)


TaskName = Annotated[str, AfterValidator(lambda name: find_task(name).name)]
