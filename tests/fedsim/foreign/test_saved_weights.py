"""Weights as torch, NumPy, transformers, peft and Opacus save them, and under wrappers' names."""

import argparse
import copy
import json
import pickle
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from opacus import GradSampleModule, PrivacyEngine
from safetensors.torch import save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from fedsim import InputError
from fedsim.attack.observation import CaptureFolder
from fedsim.foreign.declared import Declared
from fedsim.foreign.recorder import Recorder
from fedsim.models.hub import load_tokenizer
from fedsim.models.weight_files import read_pickle, read_weights
from fedsim.training.trainer import trainer_keys
from fedsim.workflow.pair import import_pair
from tests.fedsim.models.untrained import untrained

SGD = {"batch_size": 1, "optimizer": "sgd", "lr": 0.1, "steps": 1}
IDS = torch.tensor([[101, 2000, 3000, 4000, 102]])


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return untrained(tmp_path_factory.mktemp("base"), "bert")


def classifier(base):
    torch.manual_seed(0)
    return transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)


def stepped(model):
    model = copy.deepcopy(model).eval()
    model(input_ids=IDS, labels=torch.tensor([2])).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model


@pytest.fixture(scope="module")
def models(base):
    return classifier(base), stepped(classifier(base))


def holding(**parts):
    """As a LightningModule holds its model."""
    return torch.nn.ModuleDict(parts)


def with_wrapped_layers(model):
    model = copy.deepcopy(model)
    layers = model.bert.encoder.layer
    layers[0], layers[1] = checkpoint_wrapper(layers[0]), torch.compile(layers[1], backend="eager")
    return model


WRAPPERS = {
    "opacus": lambda model: GradSampleModule(copy.deepcopy(model).train()),
    "lightning": lambda model: holding(model=model),
    "any other": lambda model: holding(bert=holding(classifier=model)),
    "compiled and parallel": lambda model: torch.nn.DataParallel(torch.compile(model, backend="eager")),
    "inner layers": with_wrapped_layers,
}


def as_flower(model, path, order=lambda model: model.state_dict(), dtype=np.float32):
    parameters = ndarrays_to_parameters(
        [each.detach().numpy().astype(dtype) for each in order(model).values()]
    )
    with path.open("wb") as file:
        np.savez(file, *parameters_to_ndarrays(parameters))


def as_named_arrays(model, path):
    with path.open("wb") as file:
        np.savez_compressed(file, **{name: each.numpy() for name, each in model.state_dict().items()})


def as_lightning(model, path):
    optimizer = torch.optim.Adam([weight := torch.ones(2, requires_grad=True)])
    weight.sum().backward()
    optimizer.step()
    rest = {"epoch": 1, "optimizer_states": [optimizer.state_dict()], "hparams": argparse.Namespace(lr=1)}
    torch.save({"state_dict": holding(model=model).state_dict(), **rest}, path)


def as_torch_shards(model, path):
    state, places = model.state_dict(), {}
    path.mkdir()
    for part in (0, 1):
        shard, names = f"pytorch_model-0000{part + 1}-of-00002.bin", list(state)[part::2]
        torch.save({name: state[name] for name in names}, path / shard)
        places |= dict.fromkeys(names, shard)
    (path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))


def one_shard(model, path):
    model.save_pretrained(path, max_shard_size="1MB")
    return next(path.glob("model-00002-of-*"))


SAVERS = {
    "torch": lambda model, path: torch.save(model.state_dict(), path),
    "old torch": lambda model, path: torch.save(
        model.state_dict(), path, _use_new_zipfile_serialization=False
    ),
    "parameters": lambda model, path: torch.save(list(model.parameters()), path),
    "lightning": as_lightning,
    "opacus": lambda model, path: PrivacyEngine().save_checkpoint(
        path=path, module=WRAPPERS["opacus"](model)
    ),
    "flower": as_flower,
    "flower's float64": lambda model, path: as_flower(model, path, dtype=np.float64),
    "named arrays": as_named_arrays,
    "folder": lambda model, path: model.save_pretrained(path),
    "shards": lambda model, path: model.save_pretrained(path, max_shard_size="1MB"),
    "one shard": one_shard,
    "torch's shards": as_torch_shards,
}


def imported(folder, save, models, name, **options):
    paths = [save(model, folder / side) or folder / side for side, model in zip("ab", models, strict=True)]
    import_pair(*paths, name, folder / "run", options or {**SGD, "task": "classification"})
    (observation,) = CaptureFolder(folder / "run/captures").observations()
    return observation


@pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)
def test_each_way_to_save_gives_the_same_capture(tmp_path, base, models, save):
    observation = imported(tmp_path, save, models, base)
    for found, model in zip((observation.weights(), observation.reply()), models, strict=True):
        torch.testing.assert_close(found, dict(model.state_dict()), rtol=0, atol=0)
    assert len(observation.classes) == 3


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_any_wrapper_is_seen_through_in_the_model_and_in_its_replies(base, models, wrap):
    for given in (models[0], wrap(models[0])):
        naming = Recorder(given, load_tokenizer(base), Declared(**SGD)).naming
        found = naming.named(wrap(models[1]).state_dict())
        torch.testing.assert_close(found, dict(models[1].state_dict()), rtol=0, atol=0)


def test_a_second_model_or_head_is_not_taken_for_the_first(base, models):
    naming = Recorder(models[0], load_tokenizer(base), Declared(**SGD)).naming
    for parts, message in (
        ({"student": models[0], "teacher": models[1]}, "two models, under 'student.' and 'teacher.'"),
        ({"model": models[0], "classifier": models[1].classifier}, "both classifier.weight and model.class"),
        (
            {"model": models[0], "aux": holding(classifier=models[1].classifier)},
            "aux.classifier.weight, which",
        ),
    ):
        with pytest.raises(InputError, match=message):
            naming.named(holding(**parts).state_dict())


ADAPTERS = {
    "lora": peft.LoraConfig,
    "ia3": peft.IA3Config,
    "prompt": lambda **options: peft.PromptTuningConfig(num_virtual_tokens=4, **options),
    "prefix": lambda **options: peft.PrefixTuningConfig(num_virtual_tokens=4, **options),
}
ADAPTER_SAVERS = {
    "folder": lambda model, path: model.save_pretrained(path),
    "folder of .bin": lambda model, path: model.save_pretrained(path, safe_serialization=False),
    "peft's list": lambda model, path: as_flower(model, path, peft.get_peft_model_state_dict),
    "whole list": as_flower,
    "lightning": as_lightning,
}


@pytest.mark.parametrize(
    ("kind", "how"),
    [
        *(("lora", how) for how in ADAPTER_SAVERS),
        *(("ia3", "peft's list"), ("prompt", "folder"), ("prompt", "lightning"), ("prefix", "peft's list")),
    ],
)
def test_an_adapter_is_imported_however_it_was_saved(tmp_path, base, kind, how):
    before = peft.get_peft_model(classifier(base), ADAPTERS[kind](task_type="SEQ_CLS")).eval()
    before.save_pretrained(tmp_path / "adapter", safe_serialization="bin" not in how)
    after = stepped(before)
    observation = imported(tmp_path, ADAPTER_SAVERS[how], (before, after), str(tmp_path / "adapter"))
    model = observation.model()
    torch.testing.assert_close(model(input_ids=IDS).logits, before(input_ids=IDS).logits)
    model.load_state_dict(observation.reply(), strict=False)
    torch.testing.assert_close(model(input_ids=IDS).logits, after(input_ids=IDS).logits)


class Marker:
    """A pickle that would make a file, were it run."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return shutil.copyfile, (__file__, str(self.path))


def cut(save):
    def write(model, path):
        save(model, path)
        path.write_bytes(path.read_bytes()[:-100])

    return write


def objects(model, path):
    with path.open("wb") as file:
        np.savez(file, Marker(path.with_name("ran")))


def without_a_shard(model, path):
    one_shard(model, path).unlink()


UNREADABLE = {
    "nothing": (lambda model, path: None, "There is no file"),
    "empty": (lambda model, path: path.touch(), "truncated, or is not"),
    "cut torch": (cut(SAVERS["torch"]), "truncated, or is not"),
    "cut list": (cut(as_flower), "truncated, or is not"),
    "cut safetensors": (cut(lambda model, path: save_file(model.state_dict(), path)), "truncated"),
    "pointer": (lambda model, path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git lfs"),
    "whole model": (lambda model, path: torch.save(model.classifier, path), "holds no state dict"),
    "code": (lambda model, path: torch.save(Marker(path.with_name("ran")), path), "holds no state dict"),
    "pickle": (
        lambda model, path: path.write_bytes(pickle.dumps(Marker(path.with_name("ran")))),
        "no pickle",
    ),
    "objects": (objects, "parameters_to_ndarrays"),
    "two": (
        lambda model, path: torch.save(dict.fromkeys(("net", "ema"), model.state_dict()), path),
        "net, ema",
    ),
    "no weights": (lambda model, path: model.config.save_pretrained(path), "holds none of"),
    "a lost shard": (without_a_shard, "There is no file .*model-00002-of"),
}


@pytest.mark.parametrize(("save", "message"), UNREADABLE.values(), ids=UNREADABLE)
def test_what_cannot_be_read_is_named_and_never_run(tmp_path, models, save, message):
    save(models[0], tmp_path / "file")
    with pytest.raises(InputError, match=message):
        read_weights(tmp_path / "file")
    assert not (tmp_path / "ran").exists()


def test_a_file_too_large_to_unpack_is_refused(tmp_path, monkeypatch):
    np.savez_compressed(tmp_path / "zeros", np.zeros(10**6))
    monkeypatch.setattr("fedsim.models.weight_files.free_memory", lambda: 10**6)
    with pytest.raises(InputError, match="more than the free memory"):
        read_weights(tmp_path / "zeros.npz")


def test_settings_whose_enums_were_stored_by_name_read_the_same(tmp_path, monkeypatch):
    arguments = transformers.TrainingArguments(tmp_path, lr_scheduler_type="cosine", use_cpu=True)
    for kind in (type(arguments.optim), type(arguments.lr_scheduler_type)):
        monkeypatch.setattr(kind, "__reduce_ex__", lambda self, _: (getattr, (type(self), self.name)))
    torch.save(arguments, tmp_path / "arguments.bin")
    assert trainer_keys(read_pickle(tmp_path / "arguments.bin")) == trainer_keys(arguments)


def test_the_settings_come_from_trainers_own_file(tmp_path, base):
    settings = {
        "learning_rate": 1e-3,
        "weight_decay": 0.1,
        "warmup_steps": 1,
        "gradient_accumulation_steps": 2,
    }
    arguments = transformers.TrainingArguments(
        tmp_path / "b", per_device_train_batch_size=2, num_train_epochs=2, use_cpu=True, **settings
    )
    rows = [{"input_ids": IDS[0] + row, "labels": row % 3} for row in range(10)]
    trainer = transformers.Trainer(classifier(base), arguments, train_dataset=rows)
    for part in (trainer.model, load_tokenizer(base)):
        part.save_pretrained(tmp_path / "a")
    trainer.train()
    trainer.save_model()
    stored = tmp_path / "b/training_args.bin"
    options = {"training_arguments": str(stored)}
    with pytest.raises(InputError, match="Set `examples`"):
        import_pair(tmp_path / "a", tmp_path / "b", str(tmp_path / "a"), tmp_path / "run", options)
    observation = imported(tmp_path, lambda *_: None, "ab", str(tmp_path / "a"), examples=10, **options)
    training, table = observation.training, "bert.embeddings.word_embeddings.weight"
    assert (training.steps, training.batch_size) == (trainer.state.global_step, 4)
    # No record has this token, so its row shows the schedule and the decay alone.
    assert torch.equal(
        training.decayed(table, observation.weights()[table])[5], observation.reply()[table][5]
    )
    assert not torch.equal(observation.weights()[table][5], observation.reply()[table][5])
    (tmp_path / "arguments.json").write_text(arguments.to_json_string())
    declared = [
        Declared(training_arguments=each) for each in (arguments, stored, tmp_path / "arguments.json")
    ]
    assert declared[0] == declared[1] == declared[2]
    own = Declared(training_arguments=arguments, steps=7, lr=0.5)
    assert (own.steps, own.epochs, own.lr, own.weight_decay) == (7, None, 0.5, 0.1)
