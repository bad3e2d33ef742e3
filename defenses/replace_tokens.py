"""Swapping tokens for their neighbours in embedding space: SanText (Yue et al., 2021)."""

import functools
from collections.abc import Iterator, Sequence

import torch
from pydantic import Field, PrivateAttr
from scipy.optimize import brentq

from fedsim import AgreedModel, Defense, Record, Refusal, Strength, secure_rng_from

# So many words of the vocabulary set the temperature.
_SAMPLED_WORDS = 256
# Tokens whose distances to all words are held at once.
_AT_ONCE = 256


class _Words:
    """The public base model's tokens that are a word by themselves, with their embeddings."""

    def __init__(self, model: AgreedModel) -> None:
        self.tokenizer = tokenizer = model.tokenizer()
        self._table = model.build().get_input_embeddings().weight.detach().float()
        ordinary = sorted(set(range(len(tokenizer))) - set(tokenizer.all_special_ids))
        texts = [tokenizer.decode([token]).strip() for token in ordinary]
        again = tokenizer([f" {text}" for text in texts], add_special_tokens=False).input_ids
        self.texts = {
            token: text for token, text, ids in zip(ordinary, texts, again, strict=True) if ids == [token]
        }
        self.ids = torch.tensor(list(self.texts))
        self._vectors = self._table[self.ids]
        self.temperature = functools.cache(self._temperature)

    def distances(self, tokens: torch.Tensor) -> torch.Tensor:
        """From each token to each word. A token is no neighbour of itself."""
        distances = torch.cdist(self._table[tokens], self._vectors)
        return distances.masked_fill_(tokens[:, None] == self.ids, torch.inf)

    def _temperature(self, ratio: float) -> float:
        """At which this share of the vocabulary's words is swapped, on average."""
        distances = self.distances(self.ids[:: max(1, len(self.ids) // _SAMPLED_WORDS)])

        def excess(log_temperature: float) -> float:
            return float((distances / -(10**log_temperature)).logsumexp(1).sigmoid().mean()) - ratio

        if not excess(-6) < 0 < excess(6):
            raise Refusal(f"no temperature swaps {ratio:g} of this model's words.")
        return 10 ** brentq(excess, -6, 6, xtol=1e-4)


@functools.lru_cache(maxsize=1)
def _words(plan: str) -> _Words:
    return _Words(AgreedModel.model_validate_json(plan))


class ReplaceTokens(Defense):
    """Swaps each token for a word, the likelier the nearer their embeddings are. It gives no epsilon."""

    # The share of the vocabulary's words that would be swapped. The rest are drawn as themselves.
    ratio: float = Field(0.5, gt=0, lt=1)
    strength = Strength("ratio", 0.05, 0.99)
    keeps_guarantee = True
    _plan: str = PrivateAttr("")

    def prepare_rewrite(self, model: AgreedModel, generator: torch.Generator) -> None:
        self._plan = model.model_dump_json(exclude={"run_id", "tunings"})
        _words(self._plan).temperature(self.ratio)

    def rewrite(self, record: Record, generator: torch.Generator) -> Record:
        words = _words(self._plan)
        pieces = words.tokenizer(
            record.text,
            add_special_tokens=False,
            split_special_tokens=True,
            return_offsets_mapping=True,
            verbose=False,
        )
        draws = torch.from_numpy(secure_rng_from(generator).random((len(pieces.input_ids), 1)))
        tokens, swaps = torch.tensor(pieces.input_ids, dtype=torch.long), list[str | None]()
        for some, own_draws in zip(tokens.split(_AT_ONCE), draws.split(_AT_ONCE), strict=True):
            # The last choice is the token itself, at distance 0.
            distances = torch.nn.functional.pad(words.distances(some), (0, 1))
            shares = (distances / -words.temperature(self.ratio)).exp().cumsum(1, dtype=torch.float64)
            chosen = torch.searchsorted(shares, own_draws * shares[:, -1:])[:, 0].tolist()
            swaps += [words.texts[int(words.ids[each])] if each < len(words.ids) else None for each in chosen]
        return record.replacing(_edits(record.text, pieces.offset_mapping, swaps))

    def imitate_rewrite(self, record: Record, generator: torch.Generator) -> Record:
        # A token's likeliest outcome is itself. A second draw would share fewer tokens with the client's.
        return record

    def read_back(self, text: str) -> str:
        # For the same reason, a word's likeliest source is itself.
        return text


def _edits(
    text: str, offsets: Sequence[tuple[int, int]], swaps: Sequence[str | None]
) -> Iterator[tuple[int, int, str]]:
    """A new word gets spaces around it, so that it is read as the token that was drawn."""
    done = 0
    for (start, end), word in zip(offsets, swaps, strict=True):
        start = end - len(text[start:end].lstrip())
        # Several tokens may share one character.
        if word is not None and done <= start < end:
            before = " " if start > done and not text[start - 1].isspace() else ""
            yield start, end, f"{before}{word}{' ' if text[end : end + 1].strip() else ''}"
            done = end
