"""In which rounds each client sent an update, and what it had trained on."""

from collections import defaultdict
from collections.abc import Sequence

from fedsim.store.folder import RunFolder
from fedsim.store.plans import Progress
from fedsim.store.sums import Sums
from fedsim.store.truth import Identifier, Participation, Truth, read_summed_truths, read_truths


def rounds_sent(folder: RunFolder) -> dict[str, list[int]] | None:
    """By the client's name in the folder's files. None where the folder does not tell."""
    if not folder.progress.exists():
        return {name: list(rounds) for name, rounds in Sums(folder.captures).index.sent.items()} or None
    sent = defaultdict(list)
    for round_record in Progress.of(folder).rounds:
        for name in round_record["replies"]:
            sent[name].append(round_record["round"])
    return dict(sent)


def identifiers_sent(folder: RunFolder, client: str, rounds: Sequence[int]) -> list[Identifier] | None:
    """Those of every record that it trained on. None if no defense rewrote them, or the truth is missing."""
    found = []
    for number in rounds:
        file = folder.participation(client, number)
        if not file.exists() or (identifiers := Participation.load(file).identifiers) is None:
            return None
        found += identifiers
    return found if rounds else None


def truths_behind(
    folder: RunFolder, contributors: Sequence[str], rounds: Sequence[int], summed: bool
) -> list[list[Truth]] | None:
    """For each round, or once for their sum, one entry a contributor. None if any of it is missing."""
    if not summed:
        parts = [read_truths(folder, contributors, number) for number in rounds]
        return [part for part in parts if part] if all(parts) else None
    sent = rounds_sent(folder) or {}
    own = {name: [number for number in rounds if number in sent.get(name, rounds)] for name in contributors}
    whole = read_summed_truths(folder, own)
    return [whole] if whole else None
