"""Attacks that know how records were rewritten. They go by the defenses' code, with draws of their own."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile

import numpy as np
from scipy.special import bdtrc

from fedsim.attack.candidate_files import as_candidate
from fedsim.attack.candidates import Grant
from fedsim.attack.observation import Candidate, Observation
from fedsim.base.plugins import short_name
from fedsim.base.seeds import derive_seed
from fedsim.data.records import PAIR_DIVIDER, Record
from fedsim.data.tokenizing import tokenize
from fedsim.decision.policy import POLICY
from fedsim.defense.hooks import DefenseError, Defenses
from fedsim.defense.rewriting import (
    Hook,
    prepare_rewriting,
    read_back,
    rewrite_record,
    rewrites,
    with_repeats,
)
from fedsim.models.text import as_text, text_ids

# So many candidates show how near the imitation comes.
_SAMPLE = 50


class Imitator:
    """For one client's observations. It does nothing where no defense rewrites, or the attack is naive."""

    def __init__(self, observation: Observation, seed: int) -> None:
        self._observation, self._seed = observation, derive_seed(seed, "imitation")
        self._defenses: Defenses = ()
        self.weaknesses: list[str] = []
        # Whether a candidate's imitation may differ from what the client made of it.
        self.is_inexact = False
        try:
            self._defenses = self._prepared(self._seed) if observation._adaptive else ()
        except DefenseError as error:
            self.weaknesses.append(f"the defense {error.name}, which cannot run on this machine")

    def imitated(self, grant: Grant) -> Grant:
        """The candidates as the client would have trained on them."""
        if not self._defenses or not grant.sources:
            if grant.is_rewritten and self._observation._adaptive and not self.weaknesses:
                self.weaknesses.append("a rewriting of the records that it could not imitate")
            return grant

        def source(candidate: Candidate) -> Record:
            return with_repeats([grant.sources[tuple(candidate.ids)]])[0]

        def imitate(candidate: Candidate, draws_of: Candidate | None = None) -> Candidate:
            # The draws follow the text alone, which says nothing of the candidate's side.
            record = replace(source(candidate), id=str((draws_of or candidate).ids))
            new = rewrite_record(self._defenses, self._seed, record, "imitate_rewrite")
            return as_candidate(new, candidate, self._observation)

        self._judge(list(map(source, grant.candidates[:_SAMPLE])))
        return replace(
            grant,
            candidates=list(map(imitate, grant.candidates)),
            reference=list(map(imitate, grant.reference)),
            lineups=[
                (kind, _with_spans([imitate(each, lineup[0]) for each in lineup]))
                for kind, lineup in grant.lineups
            ],
        )

    def texts_read_back(self, recovered: Sequence[list[int]]) -> list[list[int]] | None:
        """None where reading back changes nothing."""
        found = list(map(self._read_back, recovered))
        return None if found == list(recovered) else found

    def tokens_read_back(self, tokens: list[int]) -> list[list[int]] | None:
        found = [new for token in tokens for new in self._read_back([token])]
        return None if found == tokens else [list(dict.fromkeys(found))]

    def _read_back(self, ids: list[int]) -> list[int]:
        if not self._defenses:
            return ids
        tokenizer = self._observation.tokenizer
        parts = as_text(ids, tokenizer).removeprefix("##").split(PAIR_DIVIDER)
        read = [read_back(self._defenses, part) for part in parts]
        return ids if read == parts else text_ids(PAIR_DIVIDER.join(read), tokenizer)

    def _prepared(self, seed: int) -> Defenses:
        observation = self._observation
        entries = observation._change.client_defenses or observation.defenses
        defenses = [(short_name(entry.name), observation._folder.load(entry)) for entry in entries]
        prepare_rewriting(defenses, observation._folder.plan, seed)
        return defenses if rewrites(defenses) else ()

    @cached_property
    def _stand_in(self) -> Defenses:
        """A client with a key that the imitation does not have."""
        return self._prepared(derive_seed(self._seed, "stand-in"))

    def _judge(self, records: Sequence[Record]) -> None:
        """Where the imitation is only a guess, its failure counts only if nothing is left to recognise.

        Something is left if a rewritten record resembles its original, or another rewriting under the same
        key. A cipher has the second property, and an attacker who sees enough text can break it.
        """

        def versions(defenses: Defenses, purpose: str, hook: Hook = "rewrite") -> list[Record]:
            seed = derive_seed(self._seed, purpose)
            return [
                rewrite_record(defenses, seed, replace(each, id=f"{purpose} {place}"), hook)
                for place, each in enumerate(records)
            ]

        sent, guessed = versions(self._stand_in, "sent"), versions(self._defenses, "guess", "imitate_rewrite")
        self.is_inexact = [(each.text, each.label) for each in sent] != [
            (each.text, each.label) for each in guessed
        ]
        if self.is_inexact and any(
            self._tells_apart(sent, known) for known in (records, guessed, versions(self._stand_in, "again"))
        ):
            self.weaknesses.append("a random rewriting that leaves records recognisable")

    def _tells_apart(self, sent: Sequence[Record], known: Sequence[Record]) -> bool:
        """Whether more of `sent` are nearest to their own among `known` than luck explains."""
        first, second = (
            [set(each.ids) for each in tokenize(side, self._observation.tokenizer)] for side in (sent, known)
        )
        rarity = {token: 1 / sum(token in each for each in second) for token in set().union(*second)}
        nearness = np.array([[sum(rarity[token] for token in a & b) for b in second] for a in first])
        others = np.where(np.eye(len(sent), dtype=bool), -1, nearness).max(1)
        right = int((nearness.diagonal() > others + 1e-9).sum())
        return bool(bdtrc(right - 1, len(sent), 1 / len(sent)) <= POLICY.weak_test_sign_p)


def _with_spans(lineup: Sequence[Candidate]) -> list[Candidate]:
    """What is on trial is where the rewritten records still differ."""

    def shared(rows: Sequence[list[int]]) -> int:
        return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))))

    start = shared([each.ids for each in lineup])
    after = shared([each.ids[start:][::-1] for each in lineup])
    return [replace(each, span=(start, len(each.ids) - after)) for each in lineup]
