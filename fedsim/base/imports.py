"""Importing large libraries at the start of a process that is fedsim's own."""

import gc
import importlib
import sys

# Nearly all that loading any model imports. transformers puts it off until the first one is asked for.
MODEL_LIBRARIES = (
    "torch",
    "transformers.models.bert.modeling_bert",
    "transformers.models.auto.tokenization_auto",
)


def preload(*modules: str) -> None:
    """Import them, and keep the garbage collector from walking them, then and ever after.

    No cycle that exists by now is ever freed, so call it before any work.
    """
    if all(name in sys.modules for name in modules):
        return
    gc.disable()
    try:
        for name in modules:
            importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()
