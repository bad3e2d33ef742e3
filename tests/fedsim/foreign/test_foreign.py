"""Other people's checkpoints, adapters, strategies and weight files."""

import copy
import shutil
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import Code, FitIns, FitRes, Status, ndarrays_to_parameters
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp.strategy import FedAvg
from safetensors.torch import save_file

from fedsim import InputError, RunError
from fedsim.attack.observation import CaptureFolder
from fedsim.config.loading import load_config
from fedsim.defense.agreed import AgreedModel
from fedsim.foreign.declared import Declared
from fedsim.foreign.names import Naming
from fedsim.foreign.recorder import Recorder
from fedsim.models.hub import load_tokenizer
from fedsim.planning.launch import Launch
from fedsim.planning.run import plan_run
from fedsim.workflow.audit import AttackSettings, attack_stored
from fedsim.workflow.pair import import_pair
from strategies.audit import audit
from tests.decoders import decoder
from tests.experiments.running import observations
from tests.grid import DEFAULTS, InProcessGrid, run_job
from tests.helpers import RECORDS, ROOT, TINY, entries, write_records

SGD = {"batch_size": 1, "optimizer": "sgd", "lr": 0.1, "steps": 1, "dropout": False}


def classifier(labels=("MEDICAL", "LEGAL")):
    torch.manual_seed(1)
    return transformers.AutoModelForSequenceClassification.from_pretrained(
        TINY, id2label=dict(enumerate(labels))
    )


def with_lora(model):
    return peft.get_peft_model(
        model, peft.LoraConfig(task_type="SEQ_CLS", r=4, use_rslora=True, init_lora_weights=False)
    )


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    classifier().save_pretrained(folder)
    load_tokenizer(TINY).save_pretrained(folder)
    return str(folder)


def plan(**settings):
    return plan_run(load_config({**DEFAULTS, "task": "classification", **settings}), Launch())


def test_a_trained_head_and_its_label_order_are_kept_offline(tmp_path, checkpoint):
    run_job(
        tmp_path / "run",
        model=checkpoint,
        task="classification",
        offline=True,
        attacks=[{"name": "token_set"}],
    )
    observation = observations(tmp_path / "run")["b"]
    torch.testing.assert_close(observation.weights()["classifier.weight"], classifier().classifier.weight)
    assert observation.model().config.id2label == {0: "MEDICAL", 1: "LEGAL"}
    # The legal client pulls up the second output, though "legal" sorts first.
    assert observation.reply()["classifier.bias"].argmin() == 1
    fresh = plan(model=checkpoint, head="new").server.model
    assert fresh.labels == ("legal", "medical")
    assert not torch.equal(AgreedModel.of(fresh).build().classifier.weight, classifier().classifier.weight)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"clients": {"a": "builtin:resume"}},
            "lacks: 'resume'. The model has 'MEDICAL', 'LEGAL'.*label_map",
        ),
        ({"label_map": {"legal": "LEGL"}}, "Did you mean 'LEGAL'"),
        ({"task": "ner"}, "trained head for classification"),
        ({"labels": ["a", "b", "c"]}, "names 3, but the head"),
        ({"model": "absent/model", "offline": True}, "not on this machine"),
    ],
)
def test_what_does_not_fit_the_checkpoint_is_named(tmp_path, checkpoint, changes, message):
    with pytest.raises(InputError, match=message):
        run_job(tmp_path / "run", **{"model": checkpoint, "task": "classification", **changes})


def test_an_unmapped_entity_type_is_scored_and_not_trained_on(tmp_path):
    clients, tags = {"a": write_records(tmp_path / "a.jsonl", RECORDS[:1])}, ["O", "B-PER", "I-PER"]
    planned = plan(clients=clients, task="ner", labels=tags, label_map={"name": "PER", "disease": None})
    (record,) = planned.clients[0].data.splits.train
    assert ([each.type for each in record.entities], [each.type for each in record.sensitive]) == (
        ["PER"],
        ["disease"],
    )


def test_an_adapter_folder_gives_pefts_own_outputs_and_trains_only_itself(tmp_path, checkpoint):
    theirs = with_lora(transformers.AutoModelForSequenceClassification.from_pretrained(checkpoint)).eval()
    theirs.classifier.modules_to_save.default.bias.data += 1
    theirs.save_pretrained(tmp_path / "adapter")
    run_job(tmp_path / "run", model=str(tmp_path / "adapter"), task="classification", batch_size=1)
    observation, ids = observations(tmp_path / "run")["a"], torch.tensor([[101, 2000, 3000, 102]])
    torch.testing.assert_close(observation.model()(ids).logits, theirs(ids).logits)
    assert all("lora_" in name or name.startswith("classifier") for name in observation.reply())


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "examples/configs").glob("*.yaml")))
def test_the_ready_configs_are_valid(name):
    config = load_config(ROOT / "examples/configs" / name)
    labels = {"bert-base-ner.yaml": ["O", "B-LOC", "I-LOC", "B-MISC", "I-MISC"]}.get(name)
    model = decoder("llama") if config.task == "causal_lm" else TINY
    assert plan_run(config.model_copy(update={"model": model, "labels": labels}), Launch()).attacks


def numbered(tensors):
    return {str(place): tensor for place, tensor in enumerate(tensors)}


def test_nameless_arrays_are_named_in_each_usual_order():
    model = with_lora(classifier())
    wanted = model.state_dict()[
        "base_model.model.bert.encoder.layer.1.attention.self.value.lora_A.default.weight"
    ]
    trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
    for tensors in (model.state_dict().values(), peft.get_peft_model_state_dict(model).values(), trained):
        named = Naming(model).named(numbered(tensors))
        assert torch.equal(named["bert.encoder.layer.1.attention.self.value.lora_A.default.weight"], wanted)
        assert "classifier.weight" in named


def test_nameless_arrays_that_do_not_fit_are_refused():
    model = classifier()
    names, tensors = list(model.state_dict()), list(model.state_dict().values())
    with pytest.raises(InputError, match="shapes do not fit"):
        Naming(model).named(numbered(tensors[1:]))
    for order in (names, tensors):
        order[5], order[7] = order[7], order[5]
    with pytest.raises(InputError, match=r"Array 5 should be .*query.weight, but holds .*key.weight"):
        Naming(model).named(numbered(tensors))
    assert list(Naming(model, names).named(numbered(tensors))) == names


def stepped(model, text=RECORDS[0].text):
    model = copy.deepcopy(model).eval()
    model(**load_tokenizer(TINY)(text, return_tensors="pt"), labels=torch.tensor([0])).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return model


def test_a_capture_that_cannot_be_written_stops_the_round_before_it_is_applied(tmp_path):
    applied = []

    class Noting(FedAvg):
        def aggregate_train(self, server_round, replies):
            applied.append(server_round)

    model = classifier()
    strategy, arrays = (
        audit(Noting(), model, load_tokenizer(TINY), tmp_path / "audit", **SGD),
        ArrayRecord(model.state_dict()),
    )
    messages = strategy.configure_train(1, arrays, ConfigRecord(), InProcessGrid(2))
    content = RecordDict(
        {"arrays": ArrayRecord(stepped(model).state_dict()), "metrics": MetricRecord({"num-examples": 1})}
    )
    shutil.rmtree(tmp_path / "audit")
    (tmp_path / "audit").touch()
    with pytest.raises(RunError, match="round 1 cannot be written"):
        strategy.aggregate_train(1, [Message(content, reply_to=message) for message in messages])
    assert not applied
    for state in (model.state_dict(), arrays.to_torch_state_dict()):
        torch.testing.assert_close(dict(state), dict(classifier().state_dict()), rtol=0, atol=0)


def test_results_that_share_their_arrays_are_one_aggregate(tmp_path):
    def parameters(model):
        return ndarrays_to_parameters([tensor.numpy() for tensor in model.state_dict().values()])

    model, proxies = classifier(), [SimpleNamespace(cid=cid) for cid in "12"]
    inner, mean = LegacyFedAvg(), parameters(stepped(model))
    inner.configure_fit = lambda number, sent, manager: [(proxy, FitIns(sent, {})) for proxy in proxies]
    strategy = audit(inner, model, load_tokenizer(TINY), tmp_path / "audit", **SGD)
    strategy.configure_fit(1, parameters(model), None)
    strategy.aggregate_fit(1, [(proxy, FitRes(Status(Code.OK, ""), mean, 1, {})) for proxy in proxies], [])
    (seen,) = CaptureFolder(tmp_path / "audit/captures").observations()
    assert (seen.client, seen.records) == ("node-1+node-2", 2)


def test_a_model_that_attacks_could_not_rebuild_is_refused_at_once(tmp_path):
    model = classifier()
    model.extra = torch.nn.Linear(2, 2)
    for given, message in (
        (model, "differs from yours in extra"),
        (model.extra, "Pass a transformers model"),
    ):
        with pytest.raises(InputError, match=message):
            audit(FedAvg(), given, load_tokenizer(TINY), tmp_path / "audit", **SGD)
    assert not (tmp_path / "audit").exists()


def pair(folder, before, after, model, **options):
    for name, tensors in (("before", before), ("after", after)):
        save_file(dict(tensors), folder / name)
    import_pair(folder / "before", folder / "after", model, folder / "run", {**SGD, **options})
    return attack_stored(
        folder / "run", entries(["token_set", "untangle"]), AttackSettings(), False
    ).as_data()


def test_a_bare_pair_of_files_gives_text_and_a_verdict_without_truth(tmp_path):
    model = classifier()
    found = pair(tmp_path, model.state_dict(), stepped(model).state_dict(), TINY, task="classification")
    row = found["attacks"][1]
    assert row["texts"] == [RECORDS[0].text]
    assert row["scored"] is False
    assert row["rougeL"] is None
    assert len(row["confidence"]) == 1
    assert found["verdicts"][0]["verdict"] == "leaks"


def with_old_names(model):
    tensors = {"bert.embeddings.position_ids": torch.arange(512)[None], **model.state_dict()}
    return {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in tensors.items()
    }


def test_files_with_old_names_are_imported(tmp_path, checkpoint):
    found = pair(tmp_path, with_old_names(classifier()), with_old_names(stepped(classifier())), checkpoint)
    assert found["attacks"][1]["texts"] == [RECORDS[0].text]


def test_messages_with_old_names_are_audited():
    model = classifier()
    old = with_old_names(model)
    for naming in (Naming(model), Naming(model, list(old))):
        for arrays in (old, numbered(tensor.float() for tensor in old.values())):
            torch.testing.assert_close(naming.named(arrays), dict(model.state_dict()), rtol=0, atol=0)


def test_tensors_that_did_not_move_count_as_frozen(tmp_path, checkpoint):
    model = classifier()
    model.bert.embeddings.requires_grad_(False)
    found = pair(tmp_path, model.state_dict(), stepped(model).state_dict(), checkpoint)
    assert (found["attacks"][0]["status"], found["attacks"][1]["texts"]) == (
        "not_applicable",
        [RECORDS[0].text],
    )


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({"classifier.bias": torch.zeros(2)}, {"classifier.bias": torch.zeros(2)}, "same weights"),
        ({"classifier.bias": torch.zeros(2)}, {"classifier.bias": torch.ones(3)}, "not one model"),
        ({"classifier.bias": torch.zeros(3)}, {"classifier.bias": torch.ones(3)}, r"shape \(3,\)"),
        ({"classifier.bias": torch.zeros(2)}, {"classifier.bias": torch.full((2,), torch.nan)}, "NaN"),
        ({"q.lora_A.weight": torch.zeros(2)}, {"q.lora_A.weight": torch.ones(2)}, "adapter's folder"),
    ],
)
def test_a_bad_pair_is_refused_and_nothing_is_written(tmp_path, checkpoint, before, after, message):
    with pytest.raises(InputError, match=message):
        pair(tmp_path, before, after, checkpoint)
    assert not (tmp_path / "run").exists()


def test_an_update_of_another_kind_than_declared_is_refused(tmp_path, checkpoint):
    before, after = classifier().state_dict(), stepped(classifier()).state_dict()
    with pytest.raises(InputError, match="does not hold weights"):
        pair(tmp_path, before, {name: after[name] - before[name] for name in before}, checkpoint)
    with pytest.raises(InputError, match="holds weights, but upload"):
        pair(tmp_path, before, after, checkpoint, upload="gradients")


@pytest.mark.parametrize(("declared", "confirmed"), [({"name": "noise", "sigma": 1}, True), ("clip", False)])
def test_only_declared_noise_explains_a_failed_attack(tmp_path, checkpoint, declared, confirmed):
    before = classifier().state_dict()
    after = {name: tensor + torch.randn_like(tensor) for name, tensor in before.items()}
    row = pair(tmp_path, before, after, checkpoint, defenses=[declared])["attacks"][1]
    assert (not row["weaknesses"]) == confirmed


def test_a_client_that_trains_what_the_servers_model_has_frozen_is_refused(tmp_path):
    model, after = classifier(), stepped(classifier()).state_dict()
    model.bert.embeddings.requires_grad_(False)
    recorder = Recorder(model, load_tokenizer(TINY), Declared(**SGD))
    recorder.open(tmp_path / "audit")
    with pytest.raises(InputError, match=r"trained bert\.embeddings"):
        recorder.describe({"a": 1}, recorder.sent(1, model.state_dict()), after)
