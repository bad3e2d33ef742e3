"""What a repeated round costs."""

import json

import pytest
import torch

from fedsim import Client, Refusal, RunError, Training
from fedsim.client.replay import answer_once
from fedsim.client.round import Reply
from fedsim.flower.arrays import views
from tests.experiments.running import observations
from tests.grid import InProcessGrid, run_job
from tests.helpers import model_plan


@pytest.fixture
def ask(tmp_path):
    """Returns the reply's draw and the machine that computed it, and the steps that are booked after it."""

    def ask(round_number, request=b"", run="0", machine=0, fail=False, books=True):
        def answer(draw):
            if books:
                client.remember("steps", (client.recall("steps") or 0) + 1)
            if fail:
                raise KeyError
            return Reply({"w": torch.tensor([draw, machine])}, Training(), 1)

        model = model_plan().model_copy(update={"run_id": run})
        client = Client("a", 1, round_number, memory_file=tmp_path / "a.json", model=model)
        draw, machine = answer_once(client, [request], tmp_path / f"kept-{run}", answer).tensors["w"].tolist()
        return {"draw": draw, "machine": machine, "steps": client.recall("steps")}

    return ask


def test_a_repeated_round_gets_the_kept_reply_and_is_booked_once(ask):
    assert [ask(number)["steps"] for number in (1, 1, 2, 2)] == [1, 1, 2, 2]
    assert ask(2, machine=1, fail=True) == {"draw": 0, "machine": 0, "steps": 2}


def test_an_answer_that_was_never_finished_is_booked_once(ask):
    with pytest.raises(KeyError):
        ask(1, fail=True)
    assert ask(1, machine=1) == {"draw": 0, "machine": 1, "steps": 1}


@pytest.mark.parametrize(("round_number", "request_"), [(2, b"other weights"), (1, b"1")])
def test_another_request_for_an_answered_round_is_refused(ask, round_number, request_):
    ask(1, b"1")
    ask(2, b"2")
    ask(1, run="another")
    with pytest.raises(Refusal, match="again, in another way"):
        ask(round_number, request_)


def test_without_the_kept_reply_a_round_is_drawn_anew_and_booked(ask, tmp_path):
    ask(1)
    (tmp_path / "kept-0").unlink()
    assert ask(1, machine=1) == ask(1) == {"draw": 1, "machine": 1, "steps": 2}


def test_a_ledger_of_an_earlier_format_is_carried_on(ask, tmp_path):
    ask(1)
    (tmp_path / "kept-0").unlink()
    stored = json.loads((tmp_path / "a.json").read_text())
    stored["_last_request"]["reply"], stored["format"] = "9f" * 32, 2
    (tmp_path / "a.json").write_text(json.dumps(stored))
    assert [ask(number)["steps"] for number in (1, 2)] == [2, 3]


def test_without_an_account_nothing_is_kept_and_a_repeat_may_differ(ask, tmp_path):
    ask(1, books=False)
    assert ask(1, machine=1, books=False) == {"draw": 0, "machine": 1, "steps": None}
    assert not (tmp_path / "kept-0").exists()


def test_a_repeat_keeps_what_another_run_has_booked_since(ask):
    ask(1)
    ask(1, run="another")
    assert ask(1)["steps"] == 2
    with pytest.raises(KeyError):
        ask(2, fail=True)
    ask(2, run="another")
    assert ask(2)["steps"] == 5


def test_a_run_resumed_with_other_arithmetic_sends_the_first_reply_again(tmp_path, monkeypatch):
    lost = []

    class LosesTheReply(InProcessGrid):
        def deliver(self, message):
            reply = super().deliver(message)
            if message.metadata.message_type == "train":
                lost.append(views(reply.content["arrays"]))
                raise RunError("on purpose")
            return reply

    job = {"defenses": ["lora", "dp_sgd"], "clients": {"a": "builtin:medical"}, "private_seed": "random"}
    with pytest.raises(RunError, match="on purpose"):
        run_job(tmp_path / "run", LosesTheReply, **job, batch_size=8)
    monkeypatch.setattr("defenses.dp_sgd.clipping._TOKENS_AT_ONCE", 1)
    (client,) = run_job(tmp_path / "run", resume=True, **job, batch_size=8)["clients"]
    assert client["privacy"]["steps"] == 1
    torch.testing.assert_close(observations(tmp_path / "run")["a"].reply(), lost[0], rtol=0, atol=0)
    assert not (tmp_path / "run/state/replies").exists()
