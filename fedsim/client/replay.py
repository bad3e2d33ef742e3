"""A client's memory when a resumed run asks for the same round again."""

import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fedsim.base.errors import RunError
from fedsim.base.files import read_json, write_json
from fedsim.defense.base import Client

_LAST = "_last_request"


@contextmanager
def booked_once(client: Client, request: Sequence[bytes] | None) -> Iterator[Client]:
    """The client, with the memory that it had before it first answered this very request.

    The same seed and weights give the same reply, which tells the server nothing new, so a privacy
    budget pays for it once. Another request for a round that is answered would get the same noise, and is
    refused. None is for clients that remember nothing. A repeat that fails must raise.
    """
    file = client.memory_file
    if request is None or file is None:
        yield client
        return
    digest = hashlib.sha256()
    for part in request:
        digest.update(part)
    stored = read_json(file) if file.exists() else {}
    last = stored.pop(_LAST, None)
    now = {"run": client.model and client.model.run_id, "round": client.round, "digest": digest.hexdigest()}
    is_new = not last or last["run"] != now["run"] or last["round"] < client.round
    if not is_new and last["digest"] != now["digest"]:
        raise RunError(f"the server asked for round {client.round} again, in another way than before.")
    if is_new:
        write_json(file, {**stored, _LAST: {**now, "before": stored}})
        yield client
        return
    # The file keeps the first answer's bookings until the repeat is over, so a crash never lowers them.
    repeating = dataclasses.replace(client, memory_file=None)
    repeating._memory.update(last["before"])
    yield repeating
    write_json(file, {**repeating._memory, _LAST: last})
