"""What the server saw, stored so that it describes itself.

captures/model/             the architecture, the tokenizer and the tensors that never train
captures/weights/           the trained tensors as they were sent, once a round
captures/<client>-r<n>.*    one reply: its tensors, and a description that is written last
captures/sums/              what all rounds add up to, as sums.py describes
"""

import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import Field

from fedsim.base.errors import InputError
from fedsim.base.files import atomically, read_metadata, read_tensors, write_tensors
from fedsim.base.plugins import short_name
from fedsim.base.tensors import Tensors
from fedsim.config.schema import PluginEntry
from fedsim.models import Model, ModelConfig, Tokenizer, tied_copies, trained_tensors
from fedsim.models.families import family_among
from fedsim.store.folder import round_stem
from fedsim.store.plans import ModelPlan, Stored
from fedsim.training.settings import Training

MODEL_FOLDER = "model"
MODEL_PLAN = "plan.json"
FROZEN_TENSORS = "frozen.safetensors"
WEIGHTS_FOLDER = "weights"
# Beside a matrix stored without its zero rows: for each row of the whole, whether it was kept.
_KEPT_ROWS = ":kept_rows"
_LONGEST_JOINED_NAME = 120


class Capture(Stored):
    # One client, or several for an aggregate.
    contributors: tuple[str, ...] = Field(min_length=1)
    round: int
    training: Training
    defenses: tuple[PluginEntry, ...]
    # The tensors that the reply holds, and the file in weights/ with their values as they were sent.
    tensors: tuple[str, ...]
    weights: str = Field(pattern=r"^[\w-]+\.safetensors$")
    tampered: bool = False
    run_id: str | None = None
    # For an aggregate: its nominal number of records, the deviation of its rounding error, and the
    # defenses that only some contributors ran.
    records: int | None = None
    rounding: float = 0.0
    uneven_defenses: tuple[str, ...] = ()
    # For an aggregate: what each contributor weighs in it. None named: all the same.
    examples: tuple[int, ...] = ()
    half_precision: bool = False
    # Whether the settings are someone's word, and not what a client of fedsim's stated.
    declared: bool = False
    # For the mean update of several rounds: those rounds. `round` is the last, and `weights` the first's.
    rounds: tuple[int, ...] = ()
    # What each single update weighs in it, where those are more than one a contributor.
    update_shares: tuple[float, ...] = ()
    # Whether unused rows' weight decay is taken out already. In a mean of several rounds it always is.
    without_decay: bool = False
    # What hinders every attack on it, where it is not a reply as it arrived.
    weaknesses: tuple[str, ...] = ()

    @property
    def shares(self) -> list[float]:
        if self.update_shares:
            return list(self.update_shares)
        examples = self.examples or (1,) * len(self.contributors)
        return [count / sum(examples) for count in examples]

    @property
    def client(self) -> str:
        joined = "+".join(self.contributors)
        fits = len(self.contributors) == 1 or len(joined.encode()) <= _LONGEST_JOINED_NAME
        return joined if fits else f"sum-of-{len(self.contributors)}"

    @property
    def stem(self) -> str:
        # A name comes from the client's reply, so it is not trusted to stay inside the folder.
        return round_stem(self.client, self.round).replace("/", "_").replace("\\", "_")


class Sent(NamedTuple):
    """Weights that went out, for replies to refer to."""

    round: int
    file: str
    tampered: bool
    half_precision: bool

    @classmethod
    def of(cls, round_number: int, weights: Tensors, tampered: bool = False, earlier: int = 0) -> "Sent":
        """`earlier` is how many other weights went out in the round."""
        name = f"r{round_number}{f'-{earlier}' if earlier else ''}.safetensors"
        return cls(round_number, name, tampered, _is_half_precision(weights))


class Sender(NamedTuple):
    """A client whose update is in a reply."""

    name: str
    training: Training
    defenses: tuple[PluginEntry, ...] = ()
    # None: a full batch at each step.
    records: int | None = None
    # What it weighs in an aggregate. None: as much as the others.
    examples: int | None = None


class CaptureWriter:
    """The one way to write captures: the model once, then the weights that were sent, then each reply."""

    def __init__(self, folder: Path, run_id: str | None = None) -> None:
        self.folder, self.run_id = folder, run_id
        self._sent_in_round: Counter[int] = Counter()

    def write_model(self, plan: ModelPlan, model: Model, tokenizer: Tokenizer) -> None:
        elsewhere = {*trained_tensors(model), *tied_copies(model)}
        frozen = {name: tensor for name, tensor in model.state_dict().items() if name not in elsewhere}
        self.write_parts(plan, model.config, tokenizer, frozen)

    def write_parts(
        self, plan: ModelPlan, config: ModelConfig, tokenizer: Tokenizer, frozen: Tensors
    ) -> None:
        folder = self.folder / MODEL_FOLDER
        with tempfile.TemporaryDirectory() as scratch:
            config.save_pretrained(scratch)
            tokenizer.save_pretrained(scratch)
            # A tokenizer that is written in Python keeps its vocabulary in a file of another kind.
            for file in filter(Path.is_file, Path(scratch).iterdir()):
                with atomically(folder / file.name) as copy:
                    copy.write_bytes(file.read_bytes())
        self.write(folder / FROZEN_TENSORS, frozen)
        plan.save(folder / MODEL_PLAN)

    def write_sent(self, round_number: int, weights: Tensors, tampered: bool = False) -> Sent:
        sent = Sent.of(round_number, weights, tampered, self._sent_in_round[round_number])
        self.write(self.folder / WEIGHTS_FOLDER / sent.file, weights)
        self._sent_in_round[round_number] += 1
        return sent

    def write_reply(
        self,
        sent: Sent,
        senders: Sequence[Sender],
        reply: Tensors,
        rounding: float = 0.0,
        declared: bool = False,
    ) -> Path:
        """With several senders, `reply` is their aggregate. Returns the path of its description."""
        return self.keep(self.describe(sent, senders, reply, rounding, declared), reply)

    def describe(
        self,
        sent: Sent,
        senders: Sequence[Sender],
        reply: Tensors,
        rounding: float = 0.0,
        declared: bool = False,
    ) -> Capture:
        fullest = max(senders, key=lambda each: (each.training.steps, each.training.batch_size))
        shared = [entry for entry in fullest.defenses if all(entry in each.defenses for each in senders)]
        uneven = {
            short_name(entry.name) for sender in senders for entry in sender.defenses if entry not in shared
        }
        examples = tuple(each.examples for each in senders if each.examples)
        return Capture(
            contributors=tuple(each.name for each in senders),
            round=sent.round,
            training=fullest.training,
            defenses=tuple(shared),
            tensors=tuple(reply),
            weights=sent.file,
            tampered=sent.tampered,
            run_id=self.run_id,
            records=sum(each.records or each.training.batch_size * each.training.steps for each in senders),
            rounding=rounding,
            uneven_defenses=tuple(sorted(uneven)),
            examples=examples if len(examples) == len(senders) > 1 else (),
            half_precision=sent.half_precision or _is_half_precision(reply),
            declared=declared,
        )

    def keep(self, capture: Capture, reply: Tensors) -> Path:
        path = self.folder / f"{capture.stem}.json"
        self.write_update(reply_file(path), reply)
        capture.save(path)
        return path

    def write_update(self, path: Path, update: Tensors) -> None:
        """For `read_reply`."""
        self.write(path, _without_zero_rows(update))

    def write(self, path: Path, tensors: Tensors) -> None:
        write_tensors(
            path, tensors, belongs_to=_stamp(self.run_id, path.name), nonzero=str(_nonzero(tensors))
        )


def _is_half_precision(tensors: Tensors) -> bool:
    return any(tensor.element_size() < 4 for tensor in tensors.values())


def _nonzero(tensors: Tensors) -> int:
    return sum(int(tensor.count_nonzero()) for tensor in tensors.values())


def read_sound(path: Path) -> Tensors:
    """Refuses a file with NaN, or with zeros in place of data, as a crash or a broken copy leaves it."""
    tensors = read_tensors(path)
    for name, tensor in tensors.items():
        # The extremes show any NaN or infinity, without a mask of the tensor's size.
        if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            raise InputError(
                f"{path} holds NaN or infinity in {name}. The file is damaged, or training diverged."
            )
    # Earlier releases did not store the count.
    if _nonzero(tensors) < int(read_metadata(path).get("nonzero", bool(tensors))):
        raise InputError(f"{path} is damaged: it holds zeros in place of what was written.")
    return tensors


def _stamp(run_id: str | None, file_name: str) -> str:
    return f"{run_id}/{file_name}"


def load_capture(path: Path, run_id: str | None) -> Capture:
    """Refuses one whose files are cut short, or come from another run or another capture."""
    capture, folder = Capture.load(path), path.parent
    if capture.run_id != run_id:
        raise InputError(f"{path} is from another run than {folder / MODEL_FOLDER}. Move it out.")
    if capture.stem != path.stem:
        raise InputError(f"{path} is a copy of the capture {capture.stem}, under another name. Move it out.")
    weights, frozen = folder / WEIGHTS_FOLDER / capture.weights, folder / MODEL_FOLDER / FROZEN_TENSORS
    for file in (reply_file(path), weights, frozen):
        require_of_run(file, run_id, path)
    return capture


def require_of_run(file: Path, run_id: str | None, named_by: Path) -> None:
    stamp = _stamp(run_id, file.name)
    if read_metadata(file).get("belongs_to", None if run_id else stamp) != stamp:
        raise InputError(f"{file} is from another run or capture than {named_by.name}.")


def reply_file(capture_path: Path) -> Path:
    return capture_path.with_suffix(".safetensors")


def read_reply(capture_path: Path) -> Tensors:
    reply = read_sound(reply_file(capture_path))
    for key in [key for key in reply if key.endswith(_KEPT_ROWS)]:
        name, kept = key.removesuffix(_KEPT_ROWS), reply.pop(key)
        rows = reply[name]
        reply[name] = rows.new_zeros(len(kept), rows.shape[1])
        reply[name][kept] = rows
    return reply


def _without_zero_rows(reply: Tensors) -> Tensors:
    """An embedding table's gradient is a fifth of BERT-base, and nearly all of it is zero."""
    stored, family = dict(reply), family_among(reply)
    for name, tensor in reply.items():
        if family.is_embedding_table(name):
            kept = torch.logical_or(tensor.amax(1), tensor.amin(1))
            if 2 * kept.sum() < len(kept):
                stored[name], stored[name + _KEPT_ROWS] = tensor[kept], kept
    return stored


def list_captures(folder: Path) -> Sequence[Path]:
    paths = sorted(folder.glob("*.json"))
    if not paths:
        raise InputError(f"{folder.parent} holds no captures. Give the folder of a run, which has captures/.")
    return paths
