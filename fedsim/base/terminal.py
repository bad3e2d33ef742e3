"""Printing that keeps users' text as text."""

import unicodedata

from rich.console import Console
from rich.text import Text

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)

_BIDI_CONTROLS = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def printable(text: str) -> str:
    """Spell out control characters, which could otherwise drive the terminal. Line breaks stay."""
    return "".join(
        char.encode("unicode_escape").decode()
        if char != "\n" and (unicodedata.category(char) in ("Cc", "Cs") or char in _BIDI_CONTROLS)
        else char
        for char in text
    )


def plain(text: str, style: str = "") -> Text:
    """Text for a table cell or a line, with no markup read from it."""
    return Text(printable(text), style=style)


def shows_text(asked: bool = False) -> bool:
    """Private text goes to a terminal, and into a log only if that was asked for."""
    return asked or (out.file.isatty() and err.file.isatty())


def say(message: str, style: str = "") -> None:
    err.print(plain(message, style), soft_wrap=True)


def warn(message: str) -> None:
    say(f"Warning: {message}", "yellow")
