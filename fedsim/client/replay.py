"""Answering a round again when a run is resumed, without paying for it twice."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from fedsim.base.errors import Refusal
from fedsim.base.files import read_json, read_metadata, read_tensors, sync, write_json, write_tensors
from fedsim.client.round import Reply
from fedsim.defense.base import Client
from fedsim.training.settings import Training

# The request that was taken up last, and the last one of each other run that shares the file.
_LAST, _OTHERS = "_last_request", "_other_requests"


class _Request(BaseModel):
    run: str | None
    round: int
    digest: str
    # The client's memory before it answered.
    before: dict[str, Any]
    draw: int = 0
    # None until the answer is finished, so nothing has left the client. Earlier formats hold a digest here.
    reply: str | None = "booked"


def answer_once(
    client: Client, request: Iterable[bytes], kept: Path, answer: Callable[[int], Reply]
) -> Reply:
    """Have a privacy budget pay once for each different reply that may reach the server.

    A reply that changed the client's memory is kept, and a repeated request gets it again: on a GPU, a second
    computation would differ. Another request for a round that is answered is refused.

    Args:
        client: Its memory holds the account.
        request: The bytes that tell this request from any other.
        kept: Where its last reply lies.
        answer: Takes the number of a draw, which all its randomness follows, and raises if it fails.
    """
    file, run, digest = client.memory_file, str(client.model and client.model.run_id), _digest(request)
    assert file

    def book(draw: int) -> Reply:
        entry = _Request(
            run=run, round=client.round, digest=digest, before=_memory(file), draw=draw, reply=None
        )
        _store(file, entry.before, entry)
        reply = answer(draw)
        if is_booked := _memory(file) != entry.before:
            _keep(kept, reply, f"{run}/{digest}")
        _store(file, _memory(file), entry.model_copy(update={"reply": "booked" if is_booked else "free"}))
        return reply

    with client.exclusively():
        requests = _requests(file)
        last = requests.get(run)
        if not last or last.round < client.round:
            return book(0)
        if last.digest != digest:
            raise Refusal(f"the server asked for round {client.round} again, in another way than before.")
        if last.reply is None:
            # What was booked for a reply that never left is undone, unless another run has booked on top.
            if run == list(requests)[-1]:
                _store(file, last.before, last)
            return book(last.draw)
        if last.reply == "free":
            return book(last.draw)
        # The first noise must not serve a second, different reply.
        return _kept(kept, f"{run}/{digest}") or book(last.draw + 1)


def _keep(path: Path, reply: Reply, request: str) -> None:
    write_tensors(
        path,
        reply.tensors,
        request=request,
        order="\n".join(reply.tensors),
        training=reply.training.model_dump_json(),
        examples=str(reply.examples),
    )
    sync(path, path.parent)


def _kept(path: Path, request: str) -> Reply | None:
    if not path.exists() or (about := read_metadata(path))["request"] != request:
        return None
    stored = read_tensors(path)
    tensors = {name: stored[name] for name in about["order"].split("\n")}
    return Reply(tensors, Training.model_validate_json(about["training"]), int(about["examples"]))


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def _read(file: Path) -> dict[str, Any]:
    return read_json(file) if file.exists() else {}


def _memory(file: Path) -> dict[str, Any]:
    return {key: value for key, value in _read(file).items() if key not in (_LAST, _OTHERS)}


def _requests(file: Path) -> dict[str, _Request]:
    """By run, the latest last."""
    stored = _read(file)
    entries = [*stored.get(_OTHERS, []), stored.get(_LAST)]
    return {str(each["run"]): _Request.model_validate(each) for each in entries if each}


def _store(file: Path, memory: dict[str, Any], request: _Request) -> None:
    others = [each.model_dump() for run, each in _requests(file).items() if run != str(request.run)]
    write_json(file, {**memory, _OTHERS: others, _LAST: request.model_dump()})
