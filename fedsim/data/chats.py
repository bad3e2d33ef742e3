"""Chats in data files: lists of messages, as OpenAI, Hugging Face and ShareGPT write them."""

from collections.abc import Sequence
from itertools import accumulate

from fedsim.data.notes import BadRecord, excerpt
from fedsim.data.records import ASSISTANT, TURN_SEPARATOR, USER, Entity
from fedsim.data.values import Value, is_blank, unpacked

# The keys of a message's role and of its text.
_LAYOUTS = (("role", "content"), ("from", "value"))
_ROLES = {"human": USER, "gpt": ASSISTANT, "bot": ASSISTANT, "model": ASSISTANT}
# A role and its text.
Message = tuple[str, str]


def is_chat(value: Value) -> bool:
    return isinstance(value, list) and any(map(_layout, value))


def _layout(message: Value) -> tuple[str, str] | None:
    return next(
        (keys for keys in _LAYOUTS if isinstance(message, dict) and message.keys() >= set(keys)), None
    )


def read_messages(value: Value) -> list[Message]:
    """Without the empty ones."""
    if is_blank(listed := unpacked(value)):
        return []
    if not isinstance(listed, list):
        raise BadRecord(f"it has {excerpt(listed)} where other records have a list of messages.")
    messages = []
    for message in listed:
        if not isinstance(message, dict) or not (keys := _layout(message)):
            raise BadRecord("one of its messages lacks a role or a content.")
        if not isinstance(role := message[keys[0]], str) or not role.strip():
            raise BadRecord("one of its messages has no name for its role.")
        if message.get("tool_calls"):
            raise BadRecord("one of its messages has tool_calls, which fedsim does not read.")
        role = role.strip().casefold()
        messages.append((_ROLES.get(role, role), _text(message[keys[1]])))
    return [(role, text) for role, text in messages if not is_blank(text)]


def _text(content: Value) -> str:
    parts = content if isinstance(content, list) else [{"text": "" if content is None else content}]
    texts = [text for part in parts if isinstance(part, dict) and isinstance(text := part.get("text"), str)]
    if len(texts) < len(parts):
        raise BadRecord("one of its messages holds something other than text.")
    return "".join(texts)


def joined(messages: Sequence[Message]) -> tuple[str, tuple[Entity, ...]]:
    """The `text` and the `turns` of a record."""
    starts = accumulate((len(text) + len(TURN_SEPARATOR) for _, text in messages), initial=0)
    turns = (
        Entity(start, start + len(text), role) for start, (role, text) in zip(starts, messages, strict=False)
    )
    return TURN_SEPARATOR.join(text for _, text in messages), tuple(turns)
