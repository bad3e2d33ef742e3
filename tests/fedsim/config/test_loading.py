import pytest

from fedsim import InputError
from fedsim.config.loading import load_config
from fedsim.config.overrides import parse_assignments, parse_run_config
from fedsim.config.yaml_text import dump_yaml, parse_yaml

TEXT = "# médical\nbatch_size: 8\ndefenses:\n  - {name: noise, sigma: 1e-6}\nclients:\n  no: café.jsonl\n"


def with_set(*assignments):
    return load_config(None, parse_assignments(assignments))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    (tmp_path / "c.yaml").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    config = load_config(tmp_path / "c.yaml")
    assert (config.batch_size, config.defenses[0].options) == (8, {"sigma": 1e-6})
    assert config.clients["no"].path == str(tmp_path / "café.jsonl")


def test_paths_follow_the_file_and_overrides_the_working_folder(tmp_path, monkeypatch):
    (tmp_path / "conf" / "bert").mkdir(parents=True)
    text = "model: bert\nclients: {a: {path: a.csv, defenses: ['mod.py:Mine']}}"
    (tmp_path / "conf" / "c.yaml").write_text(text)
    monkeypatch.chdir(tmp_path)
    config = load_config("conf/c.yaml", [("clients.b", "b.csv")])
    assert config.model == str(tmp_path / "conf" / "bert")
    assert [entry.path for entry in config.clients.values()] == [
        str(tmp_path / "conf/a.csv"),
        str(tmp_path / "b.csv"),
    ]
    assert config.clients["a"].defenses[0].name == f"{tmp_path}/conf/mod.py:Mine"


def test_defaults_follow_other_keys():
    assert with_set("language=zh").model == "google-bert/bert-base-chinese"
    assert with_set("upload=weights").server.strategy == "fedavg"
    assert with_set("server.strategy=fedprox").upload == "weights"


def test_a_dotted_key_changes_one_part_of_a_default():
    config = with_set("attacks.1.steps=7", "clients.legal.defenses=[prune]")
    assert (config.attacks[0].name, config.attacks[1].options["steps"]) == ("token_set", 7)
    assert [bool(entry.defenses) for entry in config.clients.values()] == [False, True, False]


def test_run_config_takes_flowers_syntax():
    text = (
        """batch-size=8 dropout=false server.lr=1e-4 out="a b" model='x' attacks="[{name: dlg, steps: 2}]" """
    )
    assert dict(parse_run_config(text)) == {
        "batch_size": 8,
        "dropout": False,
        "server.lr": 1e-4,
        "out": "a b",
        "model": "x",
        "attacks": [{"name": "dlg", "steps": 2}],
    }
    with pytest.raises(InputError, match="from 'rounds' on"):
        parse_run_config("seed=1 rounds")


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("batchsize=2", "Unknown key 'batchsize'. Did you mean 'batch_size'"),
        ("server.optimiser=sgd", "Did you mean 'optimizer'"),
        ("clients.legal.lable=x", "Did you mean 'label'"),
        ("batch_size=0", "batch_size cannot be 0"),
        ("rounds=true", "must be a number"),
        ("server.lr=.nan", "finite"),
        ("task=NER", "no task 'NER'. Choose from: causal_lm, classification, mlm, multilabel, ner"),
        ("device=gpu", "'auto', 'cpu' or 'cuda'"),
        ("capture.rounds=[3]", "round 3, but rounds is 2"),
        ("split=[0,1,1]", "nothing to train on"),
        ("split=8:1:1", "should be a list"),
        ("training.steps=2", "local_steps"),
        ("private_seed=secret", "'random'"),
        ("clients={a/b: x.csv}", "file name"),
        ("clients={}", "at least 1"),
        ("attacks.5.steps=1", "no position"),
        ("rounds", "KEY=VALUE"),
    ],
)
def test_a_fault_is_named(assignment, message):
    with pytest.raises(InputError, match=message):
        with_set(assignment)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("rounds: 1\nrounds: 2", "line 2.*twice"),
        ("server:\n\tlr: 1", "not tabs"),
        ("- 1", "key: value"),
        ("a: &a [*a]", "aliases"),
        ("a: " + "[" * 5000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_file_is_refused(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_config(tmp_path / "c.yaml")


def test_what_is_dumped_reads_back_the_same():
    value = {"a": ["1e3", 1e-6, 5e-5, 1e20, "010", 10, "no", "2024-01-01", None, "é"]}
    assert parse_yaml(dump_yaml(value), "dump") == value
