import pytest
import torch

from fedsim import InputError, Training
from fedsim.base.files import atomically, read_json, write_json
from fedsim.store.captures import Capture, CaptureWriter, read_reply, reply_file
from fedsim.store.folder import RunFolder


def test_a_failed_write_leaves_the_old_file(tmp_path):
    write_json(tmp_path / "a.json", {"a": 1})
    with pytest.raises(OSError, match="full"), atomically(tmp_path / "a.json") as temporary:
        temporary.write_text("half")
        raise OSError("disk full")
    assert [(path.name, read_json(path)) for path in tmp_path.iterdir()] == [("a.json", {"a": 1})]


@pytest.mark.parametrize(
    ("text", "message"),
    [('{"format": 99}', "Upgrade"), ("[]", "not written by fedsim"), ('{"form', "damaged")],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(InputError, match=f"a.json.*{message}"):
        read_json(tmp_path / "a.json")


def test_a_run_folder_is_private_and_claimed_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert RunFolder.create(tmp_path / "run").path.stat().st_mode & 0o777 == 0o700
    with pytest.raises(InputError, match="never overwrites"):
        RunFolder.create(tmp_path / "run")
    assert RunFolder.create(None) != RunFolder.create(None)


def test_zero_rows_take_no_space_and_come_back(tmp_path):
    table = torch.zeros(5000, 64)
    table[3], table[70, 5] = 1.0, -1e-30
    reply = {"bert.embeddings.word_embeddings.weight": table, "bias": torch.zeros(3)}
    capture = Capture(
        contributors=("../a",),
        round=1,
        training=Training(),
        defenses=(),
        tensors=tuple(reply),
        weights="r1.safetensors",
    )
    path = CaptureWriter(tmp_path).write_reply(capture, reply)
    torch.testing.assert_close(read_reply(path), reply, rtol=0, atol=0)
    assert path.parent == tmp_path
    assert reply_file(path).stat().st_size < table.nbytes / 100
