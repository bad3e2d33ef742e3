"""Which of some records an update was trained on. docs/confirm.md gives the method and its limits."""

from collections.abc import Sequence

import torch

from attacks.confirm.evidence import Findings, less_their_values, together
from attacks.confirm.head import regress_head, trained_itself
from attacks.confirm.regression import regress
from attacks.confirm.session import Session
from attacks.confirm.trial import try_update
from attacks.confirm.updates import Updates
from attacks.confirm.whitening import noise_to_signal
from fedsim import AttackContext, Candidate, MembershipAttack, NotApplicable, Observation, Reconstruction

# The noise's energy over the gradients'. Whitening is the stronger test below the first, and regression above
# the second. In between it depends on how many of the update's records are candidates, so both run.
_NOISY, _DROWNED = 1.0, 100.0


class Confirm(MembershipAttack):
    """Matches each candidate's gradient with the update, after whitening both."""

    knows_no_records = True
    works_when = "The candidates are the records word for word. Any number of steps and any tuning will do."

    def reconstruct(self, observation: Observation, context: AttackContext) -> Reconstruction:
        return self.reconstruct_many([observation], context)[0]

    def reconstruct_many(
        self, observations: Sequence[Observation], context: AttackContext
    ) -> list[Reconstruction]:
        """Each round's scores hold the evidence of the earlier rounds too. Stretches share one answer."""
        if not observations[0].candidates:
            raise NotApplicable("there are no candidates to confirm.")
        session, lineups = Session(observations, context), observations[0].lineups
        if observations[0].rounds:
            answers = [_answer(_test(observations, session), lineups, session)] * len(observations)
        else:
            rounds: list[Findings] = []
            answers = []
            for observation in observations:
                rounds += _test([observation], session)
                answers.append(_answer(rounds, lineups, session))
        session.close()
        return answers


def _test(observations: Sequence[Observation], session: Session) -> list[Findings]:
    """One round, or a training's stretches. Nothing once time is up."""
    if not session.goes_on():
        return []
    updates = Updates(observations)
    if trained_itself(updates.last_view, observations[-1]):
        return [regress_head(observations, updates.last_view, session.device)]
    noise, found = noise_to_signal(updates.last_view), []
    if noise >= _NOISY:
        found.append(regress(updates, session))
    if noise < _DROWNED and session.goes_on():
        tried = (try_update(each, session) for each in updates.each() if each.is_first or session.goes_on())
        found.append(together(list(tried)))
    return [
        found[-1]._replace(scores=torch.stack([each.scores for each in found]).sum(0) / len(found) ** 0.5)
    ]


def _answer(
    rounds: list[Findings], lineups: Sequence[Sequence[Candidate]], session: Session
) -> Reconstruction:
    found = together(rounds)
    values = [tuple(record.ids[slice(*record.span or (0, None))]) for lineup in lineups for record in lineup]
    linked = found.lineups.split(list(map(len, lineups))) if lineups else []
    # A model that learns its task at once takes little from later steps, which then only blur the score.
    baselines = {"loss_drop": found.loss_drop, "cosine": found.cosine, "early": found.early}
    return Reconstruction(
        scores=found.scores.tolist(),
        baselines={name: each.tolist() for name, each in baselines.items() if each is not None},
        lineup_scores=[each.tolist() for each in less_their_values(linked, values)],
        cut_short=session.cut_short,
    )
