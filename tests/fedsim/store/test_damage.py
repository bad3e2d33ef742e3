"""A damaged capture is refused by its file's name, and never passes for an attack's failure."""

import json
import re
import shutil

import pytest
import torch

from fedsim import InputError, Training
from fedsim.store.captures import CaptureWriter, Sender, read_reply
from fedsim.store.folder import RunFolder
from tests.helpers import ROOT, attack, capture

JSON_DAMAGE = {
    "cut short": lambda raw: raw[: len(raw) // 2],
    "zeroed": lambda raw: bytes(len(raw)),
    "an empty object": lambda raw: b"{}",
    "a list": lambda raw: b"[1]",
    "missing": lambda raw: None,
}


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return capture(tmp_path_factory.mktemp("sound"), defenses=["freeze_embeddings"]).path


def damaged(source, tmp_path, file, damage):
    shutil.copytree(source, tmp_path / "run")
    path = tmp_path / "run/captures" / file
    raw = damage(path.read_bytes())
    path.unlink() if raw is None else path.write_bytes(raw)
    return RunFolder(tmp_path / "run")


def overwritten(byte, share):
    def damage(raw):
        data = len(raw) - 8 - int.from_bytes(raw[:8], "little")
        return raw[: -int(share * data)] + byte * int(share * data)

    return damage


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("damage", JSON_DAMAGE.values(), ids=JSON_DAMAGE)
def test_a_damaged_description_of_the_model(sound, tmp_path, file, damage):
    with pytest.raises(InputError, match=rf"\b{re.escape(file)}"):
        attack(damaged(sound, tmp_path, f"model/{file}", damage), "untangle")


@pytest.mark.parametrize("change", [{"hidden_size": 64}, {"num_attention_heads": 7}, {"hidden_act": "gel"}])
def test_the_config_of_another_model(sound, tmp_path, change):
    def edit(raw):
        return json.dumps({**json.loads(raw), **change}).encode()

    with pytest.raises(InputError, match=r"model/config\.json does not describe"):
        attack(damaged(sound, tmp_path, "model/config.json", edit), "untangle")


@pytest.mark.parametrize("file", ["a-r1", "weights/r1", "model/frozen"])
@pytest.mark.parametrize(
    ("byte", "share", "message"), [(b"\0", 1, "zeros"), (b"\0", 0.1, "zeros"), (b"\xff", 0.1, "NaN")]
)
def test_overwritten_tensors(sound, tmp_path, file, byte, share, message):
    with pytest.raises(InputError, match=rf"{file}\.safetensors .*{message}"):
        attack(damaged(sound, tmp_path, f"{file}.safetensors", overwritten(byte, share)), "untangle")


def test_zeros_in_a_capture_of_an_earlier_release(tmp_path):
    folder = damaged(ROOT / "tests/stored/format-1", tmp_path, "a-r1.safetensors", overwritten(b"\0", 1))
    with pytest.raises(InputError, match=r"a-r1\.safetensors is damaged"):
        attack(folder, "token_set")


def test_zeros_that_a_client_sent_are_no_damage(tmp_path):
    writer, zeros = CaptureWriter(tmp_path), {"classifier.bias": torch.zeros(2)}
    path = writer.write_reply(writer.write_sent(1, zeros), [Sender("a", Training())], zeros)
    torch.testing.assert_close(read_reply(path), zeros)
