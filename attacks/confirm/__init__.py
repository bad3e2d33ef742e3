"""Which of some records an update was trained on. docs/confirm.md gives the method and its limits."""

from collections.abc import Sequence

import torch

from attacks.confirm.evidence import less_their_values, over_rounds
from attacks.confirm.trial import Findings, try_round
from fedsim import (
    AttackContext,
    Candidate,
    MembershipAttack,
    NotApplicable,
    Observation,
    Reconstruction,
    derive_seed,
    seeded,
)


class Confirm(MembershipAttack):
    """Matches each candidate's gradient with the update, after whitening both."""

    knows_no_records = True
    works_when = "The candidates are the records word for word. Any number of steps and any tuning will do."

    def reconstruct(self, observation: Observation, context: AttackContext) -> Reconstruction:
        return self.reconstruct_many([observation], context)[0]

    def reconstruct_many(
        self, observations: Sequence[Observation], context: AttackContext
    ) -> list[Reconstruction]:
        """Each round's scores hold the evidence of the earlier rounds too."""
        if not observations[0].candidates:
            raise NotApplicable("there are no candidates to confirm.")
        rounds: list[Findings] = []
        pooled = []
        for done, observation in enumerate(observations):

            def progress(share: float, done: int = done) -> None:
                context.progress(done + share, len(observations))

            skipped = bool(rounds) and context.out_of_time()
            if not skipped:
                with seeded(derive_seed(context.seed, "confirm", observation.round)):
                    rounds.append(try_round(observation, context, progress))
            progress(1)
            pooled.append(_pool(rounds, observation.lineups, skipped))
        return pooled


def _pool(rounds: list[Findings], lineups: Sequence[Sequence[Candidate]], skipped: bool) -> Reconstruction:
    def stacked(name: str) -> torch.Tensor:
        return torch.stack([getattr(each, name) for each in rounds])

    values = [tuple(record.ids[slice(*record.span or (0, None))]) for lineup in lineups for record in lineup]
    linked = stacked("lineups").mean(0).split(list(map(len, lineups))) if lineups else []
    return Reconstruction(
        scores=over_rounds(stacked("scores")).tolist(),
        baselines={
            name: stacked(name).nan_to_num(0, 0, 0).mean(0).tolist() for name in ("loss_drop", "cosine")
        },
        lineup_scores=[each.tolist() for each in less_their_values(linked, values)],
        cut_short=skipped or any(each.cut_short for each in rounds),
        weaknesses=rounds[-1].weaknesses,
    )
