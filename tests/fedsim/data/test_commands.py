import json

import pytest
from typer.testing import CliRunner

from fedsim.base.errors import InputError
from fedsim.cli.data import app

MODEL = "model=google/bert_uncased_L-2_H-128_A-2"
RECORD = {
    "text": "Anna [red] \x1b[2J left",
    "label": "a",
    "entities": [{"start": 0, "end": 4, "type": "PER"}],
}


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_inspect_as_json(write):
    summary = json.loads(
        run("inspect", write([RECORD] * 2), "--json", "--set", MODEL, "--set", "max_length=4")
    )
    assert summary["records"] == 2
    assert summary["entities"] == 2
    assert summary["labels"] == {"a": 2}
    assert summary["format"] == "jsonl"
    assert summary["encoding"] == "utf-8"
    assert summary["coverage"]["truncated_records"] == 2


def test_inspect_shows_text_as_text(write):
    shown = run("inspect", write([RECORD]), "--set", MODEL)
    assert "[Anna](PER) [red] \\x1b[2J left" in shown
    assert "Truncated" in shown


def test_inspect_follows_the_language_and_works_offline(write, monkeypatch):
    def unreachable(name):
        raise InputError(f"{name} cannot be reached.")

    monkeypatch.setattr("fedsim.models.hub.load_tokenizer", unreachable)
    summary = json.loads(run("inspect", write("患者头痛三天。\n"), "--json"))
    assert summary["records"] == 1
    assert summary["coverage"] is None
    assert "bert-base-chinese cannot be reached" in summary["warnings"][0]
    with pytest.raises(InputError, match="cannot be reached"):
        run("inspect", write("患者头痛三天。\n"), "--set", MODEL)


def test_a_misspelt_key(write):
    with pytest.raises(InputError, match="Did you mean 'label'"):
        run("inspect", write([RECORD]), "--set", "lable=a")


def test_convert_overwrites_only_when_told_and_never_its_input(write, tmp_path):
    source, out = write([RECORD]), tmp_path / "new" / "out.jsonl"
    run("convert", source, "--out", out)
    assert json.loads(out.read_text()) == RECORD
    with pytest.raises(InputError, match="--force"):
        run("convert", source, "--out", out)
    run("convert", source, "--out", out, "--force", "--set", "label=false")
    assert json.loads(out.read_text())["label"] is None
    with pytest.raises(InputError, match="is being read"):
        run("convert", source, "--out", source, "--force")


def test_generate(tmp_path):
    run("generate", "--out", tmp_path)
    names = {
        f"{domain}.{language}.jsonl" for domain in ("medical", "legal", "resume") for language in ("en", "zh")
    }
    assert {path.name for path in tmp_path.iterdir()} == names
    assert json.loads((tmp_path / "legal.zh.jsonl").read_text(encoding="utf-8").split("\n")[0])["entities"]
