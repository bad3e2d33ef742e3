"""A client's memory when a resumed run asks for the same round again."""

import copy
import dataclasses
import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from fedsim.base.errors import RunError
from fedsim.base.files import read_json, write_json
from fedsim.defense.base import Client

Reply = TypeVar("Reply")
# The request that was taken up last, and the last one of each other run that shares the file.
_LAST, _OTHERS = "_last_request", "_other_requests"


def answer_once(
    client: Client,
    request: Iterable[bytes],
    answer: Callable[[Client, int], Reply],
    content: Callable[[Reply], Iterable[bytes]],
) -> Reply:
    """Have a privacy budget pay once for each different reply that may reach the server.

    `answer` gets the client and the number of a draw, which all its randomness follows, and raises if it
    fails. A repeated request gets the same draw. If that gives the very same reply, the server learns nothing
    new. If not, as on other hardware, the reply is dropped, and a new draw is booked. Another request for a
    round that is answered is refused.
    """
    file = client.memory_file
    if file is None:
        return answer(client, 0)
    run, asked = str(client.model and client.model.run_id), _digest(request)

    def book(draw: int) -> Reply:
        entry = {"run": run, "round": client.round, "digest": asked, "draw": draw, "before": _memory(file)}
        _store(file, _memory(file), {**entry, "reply": None})
        reply = answer(client, draw)
        _store(file, _memory(file), {**entry, "reply": _digest(content(reply))})
        return reply

    with client.exclusively():
        requests = _requests(file)
        last = requests.get(run)
        if not last or last["round"] < client.round:
            return book(0)
        if last["digest"] != asked:
            raise RunError(f"the server asked for round {client.round} again, in another way than before.")
        # An earlier release kept no digest of its replies.
        draw, sent = last.get("draw", 0), last.get("reply", "unknown")
        if sent is None and run != list(requests)[-1]:
            # Another run has booked on top of this one's unfinished answer, which can then not be undone.
            return book(draw)
        # The file keeps the first answer's bookings while the repeat runs, so a crash never lowers them.
        repeating = dataclasses.replace(client, memory_file=None)
        repeating._memory.update(copy.deepcopy(last["before"]))
        reply = answer(repeating, draw)
        if sent is None:
            _store(file, repeating._memory, {**last, "reply": _digest(content(reply))})
        elif repeating._memory != last["before"] and _digest(content(reply)) != sent:
            del reply
            return book(draw + 1)
        return reply


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _read(file: Path) -> dict[str, Any]:
    return read_json(file) if file.exists() else {}


def _memory(file: Path) -> dict[str, Any]:
    return {key: value for key, value in _read(file).items() if key not in (_LAST, _OTHERS)}


def _requests(file: Path) -> dict[str, dict[str, Any]]:
    """By run, the latest last."""
    stored = _read(file)
    return {str(each["run"]): each for each in [*stored.get(_OTHERS, []), stored.get(_LAST)] if each}


def _store(file: Path, memory: dict[str, Any], request: dict[str, Any]) -> None:
    others = [each for run, each in _requests(file).items() if run != str(request["run"])]
    write_json(file, {**memory, _OTHERS: others, _LAST: request})
