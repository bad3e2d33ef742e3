import pytest
import torch

from fedsim import InputError, Training
from fedsim.base.files import atomically, read_json, write_json
from fedsim.config.schema import PluginEntry
from fedsim.store.captures import Capture, CaptureWriter, Sender, read_reply, reply_file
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
    writer = CaptureWriter(tmp_path)
    path = writer.write_reply(writer.write_sent(1, reply), [Sender("../a", Training())], reply)
    torch.testing.assert_close(read_reply(path), reply, rtol=0, atol=0)
    assert path.parent == tmp_path
    assert reply_file(path).stat().st_size < table.nbytes / 100


def test_an_aggregate_is_described_by_all_its_senders(tmp_path):
    writer, tensors = CaptureWriter(tmp_path), {"bias": torch.ones(3)}
    clip, noise = PluginEntry(name="clip"), PluginEntry(name="noise")
    senders = [
        Sender("a", Training(batch_size=2), (clip, noise), examples=10),
        Sender("b", Training(batch_size=3), (clip,), examples=30),
    ]
    writer.write_sent(1, tensors)
    capture = Capture.load(writer.write_reply(writer.write_sent(1, tensors, tampered=True), senders, tensors))
    assert (capture.client, capture.records, capture.training.batch_size) == ("a+b", 5, 3)
    assert (capture.defenses, capture.uneven_defenses) == ((clip,), ("noise",))
    assert capture.shares == [0.25, 0.75]
    assert capture.weights == "r1-1.safetensors"
    assert capture.tampered
