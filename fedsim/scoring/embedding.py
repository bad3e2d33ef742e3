"""An attack's error in embedding space, where the lower bounds live."""

from collections.abc import Sequence

import torch

from fedsim.base.errors import InputError
from fedsim.base.files import open_tensors
from fedsim.models.families import family_among
from fedsim.models.names import without_adapter
from fedsim.store import captures
from fedsim.store.folder import RunFolder, round_stem


def word_table(folder: RunFolder, client: str, round_number: int) -> torch.Tensor:
    capture = captures.Capture.load(folder.captures / f"{round_stem(client, round_number)}.json")
    files = (captures.WEIGHTS_FOLDER, capture.weights), (captures.MODEL_FOLDER, captures.FROZEN_TENSORS)
    for parts in files:
        with open_tensors(folder.captures.joinpath(*parts)) as stored:
            wanted = family_among(stored.offset_keys()).word_table
            for name in stored.offset_keys():
                if without_adapter(name) == wanted:
                    return stored.get_tensor(name).float()
    raise InputError(f"{folder.captures} holds no word embeddings.")


def embedding_error(
    table: torch.Tensor, pairs: Sequence[tuple[Sequence[int], Sequence[int]]]
) -> float | None:
    """The root mean square distance between each true token and the one recovered in its place.

    Where none was, the vocabulary's mean stands in: the best guess of an attacker who knows nothing.
    """
    squares, mean = [], table.mean(0)
    for truth, recovered in pairs:
        guesses = mean.repeat(len(truth), 1)
        guesses[: len(recovered)] = table[list(recovered[: len(truth)])]
        squares += (table[list(truth)] - guesses).square().sum(1).tolist()
    return (sum(squares) / len(squares)) ** 0.5 if squares else None
