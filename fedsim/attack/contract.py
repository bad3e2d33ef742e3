"""What every attack must keep to, as a check for its author's tests."""

import shutil
import tempfile
from pathlib import Path

from fedsim.attack.base import Attack
from fedsim.attack.local_run import LocalRun
from fedsim.attack.membership import MembershipAttack
from fedsim.attack.observation import CaptureFolder
from fedsim.attack.pipeline import AttackRun
from fedsim.base.progress import untracked
from fedsim.base.tensors import choose_device
from fedsim.data.records import Record
from fedsim.defense.agreed import AgreedModel
from fedsim.training.settings import Training

TINY_MODEL = "google/bert_uncased_L-2_H-128_A-2"
_RECORDS = (
    Record("the patient has asthma", "medical"),
    Record("he was charged with fraud last year", "legal"),
)
_UNUSED = (Record("the jury was sworn in", "legal"), Record("her blood pressure is high", "medical"))


def check_attack(attack: Attack, model: str = TINY_MODEL) -> None:
    """Raise AssertionError unless an attack runs on a real capture, and repeats itself.

    The capture holds two short records. Unless the attack asks for `knowledge` or tests membership, the truth
    is deleted first.

    Args:
        attack: An instance.
        model: By default the two-layer BERT.
    """
    name = type(attack).__name__
    with tempfile.TemporaryDirectory() as scratch:
        plan = AgreedModel(name=model, task="classification", language="en", labels=("legal", "medical"))
        local_run = LocalRun(Path(scratch), plan)
        local_run.capture("check", _RECORDS, Training(batch_size=2, dropout=0), _UNUSED)
        folder = local_run.folder
        if not attack.knowledge and not isinstance(attack, MembershipAttack):
            shutil.rmtree(folder.truth("check", 1).parent)
        attack.prepare("en")
        work = AttackRun(name, attack, folder, CaptureFolder(folder.captures), 0, choose_device("cpu"))
        first, second = (work.run(untracked)[0] for _ in range(2))
    if first.status != "ok":
        raise AssertionError(f"{name} ends as {first.status} on an undefended gradient: {first.reason}")
    if first.ids is not None and len(first.ids) > len(_RECORDS):
        raise AssertionError(f"{name} returns {len(first.ids)} texts for {len(_RECORDS)} records.")
    if (first.texts, first.scores) != (second.texts, second.scores):
        raise AssertionError(f"{name} gives another answer for the same seed. Draw from context.seed.")
