import json

import peft
import pytest
import torch
import transformers

import fedsim
from fedsim.data.encoding import encode
from fedsim.data.records import Record
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.trained import save_model
from fedsim.models import trained_tensors
from fedsim.training.evaluation import evaluate
from tests.grid import run_job
from tests.helpers import LABELS, TINY, entries, model_plan

HALVED = """
from fedsim import Tuning

class Halved(Tuning):
    def prepare(self, model):
        model.bert.pooler.register_forward_hook(lambda layer, given, output: output / 2)
"""


def learning(steps):
    return {
        "upload": "weights",
        "training": {"optimizer": "adam", "lr": 3e-3, "steps": steps},
        "batch_size": 8,
    }


def held_out(run):
    plans = [json.loads(file.read_text()) for file in (run / "state/clients").glob("*.json")]
    return [Record.from_json(each) for plan in plans for each in plan["records"]["test"]]


def test_a_stock_pipeline_gives_the_reported_accuracy_under_lora(tmp_path):
    results = run_job(tmp_path / "run", task="classification", defenses=["lora"], **learning(12))
    classify = transformers.pipeline("text-classification", str(tmp_path / "run/model"))
    records = held_out(tmp_path / "run")
    answers = classify([record.text for record in records], truncation=True)
    correct = sum(answer["label"] == record.label for answer, record in zip(answers, records, strict=True))
    assert len({answer["label"] for answer in answers}) > 1
    assert 100 * correct / len(records) == pytest.approx(results["utility"]["test"], abs=0.01)


def test_the_saved_tagger_gives_the_reported_f1_and_is_the_only_copy(tmp_path):
    results = run_job(
        tmp_path / "run", capture={"rounds": []}, clients={"a": "builtin:medical"}, **learning(30)
    )
    folder = tmp_path / "run/model"
    model = transformers.AutoModelForTokenClassification.from_pretrained(folder)
    tokenizer, labels = transformers.AutoTokenizer.from_pretrained(folder), [*model.config.id2label.values()]
    records = encode(
        held_out(tmp_path / "run"),
        tokenizer,
        task="ner",
        labels=labels,
        max_length=tokenizer.model_max_length,
    )
    assert (
        0
        < evaluate(model, records, "ner", labels).score
        == pytest.approx(results["utility"]["test"], abs=0.01)
    )
    assert list(tmp_path.rglob("*.safetensors")) == [folder / "model.safetensors"]


def test_a_server_that_does_not_learn_saves_no_model(tmp_path):
    run_job(tmp_path / "run", server={"lr": 0}, split=[1, 0, 0])
    assert not (tmp_path / "run/model").exists()


def moved_and_saved(folder, agreed):
    """The logits of a model whose trained tensors have all moved, with the ids that give them."""
    model, ids = agreed.build().eval(), torch.tensor([[101, 2023, 2003, 1037, 3231, 102]])
    with torch.no_grad(), fedsim.seeded(0):
        for tensor in trained_tensors(model).values():
            tensor.add_(torch.randn_like(tensor), alpha=0.05)
    save_model(folder, agreed, trained_tensors(model))
    return ids, model(input_ids=ids).logits


@pytest.mark.parametrize(
    ("task", "tunings"),
    [
        ("mlm", []),
        ("mlm", ["lora"]),
        ("multilabel", ["freeze_embeddings"]),
        ("ner", [{"name": "lora", "target_modules": ["dense", "word_embeddings"]}]),
    ],
)
def test_both_loaders_give_the_trained_logits(tmp_path, task, tunings):
    agreed = model_plan(task).model_copy(update={"tunings": tuple(entries(tunings))})
    ids, logits = moved_and_saved(tmp_path, agreed)
    stock = getattr(transformers, f"AutoModelFor{agreed.objective.head}").from_pretrained(tmp_path)
    for model in (stock, fedsim.load_model(tmp_path)[0]):
        torch.testing.assert_close(model(input_ids=ids).logits, logits, atol=1e-4, rtol=1e-4)
    assert stock.config.problem_type == agreed.objective.problem_type


def test_an_adapter_that_the_model_came_with_is_merged(tmp_path):
    base = transformers.AutoModelForSequenceClassification.from_pretrained(TINY)
    options = {"task_type": "SEQ_CLS", "use_dora": True}
    peft.get_peft_model(base, peft.LoraConfig(**options)).save_pretrained(tmp_path / "adapter")
    agreed = AgreedModel(
        name=TINY,
        task="classification",
        language="en",
        labels=LABELS["classification"],
        adapter=options,
        adapter_folder=str(tmp_path / "adapter"),
    )
    ids, logits = moved_and_saved(tmp_path / "model", agreed)
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    torch.testing.assert_close(stock(input_ids=ids).logits, logits, atol=1e-4, rtol=1e-4)


def test_a_model_that_is_not_stock_loads_only_with_its_tuning(tmp_path):
    (tmp_path / "halved.py").write_text(HALVED)
    tunings = tuple(entries([f"{tmp_path}/halved.py:Halved", "lora"]))
    ids, logits = moved_and_saved(tmp_path / "model", model_plan().model_copy(update={"tunings": tunings}))
    with pytest.raises(OSError, match=r"model\.safetensors"):
        transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "model")
    with pytest.raises(fedsim.InputError, match="set load_code"):
        fedsim.load_model(tmp_path / "model")
    model, _ = fedsim.load_model(tmp_path / "model", load_code=True)
    torch.testing.assert_close(model(input_ids=ids).logits, logits)
    with pytest.raises(fedsim.InputError, match="holds no model"):
        fedsim.load_model(tmp_path)
