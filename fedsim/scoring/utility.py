"""What stands beside a utility: the trivial baseline, macro-F1 and chance. They need the clients' truth."""

from collections.abc import Iterable
from typing import TypeVar

from fedsim.data.tasks import Task
from fedsim.store.folder import RunFolder
from fedsim.store.results import Evaluation, HeldOut, HeldOutScores, Utility
from fedsim.store.truth import LossTallies, Tallies
from fedsim.training.evaluation import Tally
from fedsim.training.perplexity import Losses

Scores = TypeVar("Scores", bound=HeldOutScores)


def with_baselines(utility: Utility, folder: RunFolder, task: Task) -> Utility:
    """Scores stay as they are where the counts of any of their clients are missing."""

    def completed(scores: Scores, clients: Iterable[str], round_number: int) -> Scores:
        files = [folder.tallies(name, round_number) for name in clients]
        if scores.trivial or not all(file.exists() for file in files):
            return scores
        if task.is_causal:
            return scores.model_copy(update={"trivial": _of_base(list(map(LossTallies.load, files)))})
        tallies = list(map(Tallies.load, files))
        dev, test = Tally.total(each.dev for each in tallies), Tally.total(each.test for each in tallies)
        beside = {"trivial": HeldOut(dev=dev.trivial(task), test=test.trivial(task))}
        if dev.by_label:
            beside["macro_f1"] = HeldOut(dev=dev.macro_f1, test=test.macro_f1)
            beside["chance"] = HeldOut(dev=dev.chance, test=test.chance)
        return scores.model_copy(update=beside)

    def of_round(entry: Evaluation) -> Evaluation:
        clients = {name: completed(scores, [name], entry.round) for name, scores in entry.clients.items()}
        return completed(entry, clients, entry.round).model_copy(update={"clients": clients})

    last = utility.history[-1]
    # A run that stopped early has a history, and no final score.
    if utility.dev is not None or utility.test is not None:
        utility = completed(utility, last.clients, last.round)
    return utility.model_copy(update={"history": list(map(of_round, utility.history))})


def _of_base(tallies: list[LossTallies]) -> HeldOut:
    return HeldOut(
        dev=Losses.total(each.dev.of_base for each in tallies).perplexity,
        test=Losses.total(each.test.of_base for each in tallies).perplexity,
    )
