"""What a repeated round costs."""

import pytest

from fedsim import Client, RunError
from fedsim.client.replay import answer_once
from fedsim.store.truth import Truth
from tests.grid import InProcessGrid, run_job
from tests.helpers import model_plan


@pytest.fixture
def ask(tmp_path):
    """Returns the reply's draw, and the steps that are booked after it."""

    def ask(round_number, request=b"", run="0", machine=b"", fail=False, books=True):
        def answer(client, draw):
            if books:
                client.remember("steps", (client.recall("steps") or 0) + 1)
            if fail:
                raise KeyError
            return draw

        model = model_plan().model_copy(update={"run_id": run})
        client = Client("a", 1, round_number, memory_file=tmp_path / "a.json", model=model)
        draw = answer_once(client, [request], answer, lambda draw: [machine, bytes([draw])])
        return {"draw": draw, "steps": client.recall("steps")}

    return ask


def test_the_very_same_reply_is_booked_once(ask):
    assert [ask(number)["steps"] for number in (1, 1, 2, 2)] == [1, 1, 2, 2]


def test_a_repeat_that_fails_lowers_nothing(ask):
    ask(1)
    with pytest.raises(KeyError):
        ask(1, fail=True)
    assert ask(2)["steps"] == 2


def test_an_answer_that_was_never_finished_is_booked_once(ask):
    with pytest.raises(KeyError):
        ask(1, fail=True)
    assert ask(1, machine=b"other") == {"draw": 0, "steps": 1}


@pytest.mark.parametrize(("round_number", "request_"), [(2, b"other weights"), (1, b"1")])
def test_another_request_for_an_answered_round_is_refused(ask, round_number, request_):
    ask(1, b"1")
    ask(2, b"2")
    ask(1, run="another")
    with pytest.raises(RunError, match="again, in another way"):
        ask(round_number, request_)


def test_a_repeat_that_differs_is_drawn_anew_and_booked(ask):
    ask(1)
    assert ask(1, machine=b"other") == {"draw": 1, "steps": 2}
    assert ask(1, machine=b"other") == {"draw": 1, "steps": 2}
    assert ask(1) == {"draw": 2, "steps": 3}


def test_without_an_account_a_repeat_may_differ(ask):
    ask(1, books=False)
    assert ask(1, machine=b"other", books=False)["draw"] == 0


def test_a_repeat_keeps_what_another_run_has_booked_since(ask):
    ask(1)
    ask(1, run="another")
    assert ask(1)["steps"] == 2
    with pytest.raises(KeyError):
        ask(2, fail=True)
    ask(2, run="another")
    assert ask(2)["steps"] == 5


def test_a_run_resumed_with_other_arithmetic_pays_for_new_batches_and_noise(tmp_path, monkeypatch):
    class LosesTheReply(InProcessGrid):
        def deliver(self, message):
            reply = super().deliver(message)
            if message.metadata.message_type == "train":
                raise RunError("on purpose")
            return reply

    job = {"defenses": ["lora", "dp_sgd"], "clients": {"a": "builtin:medical"}, "batch_size": 8}
    with pytest.raises(RunError, match="on purpose"):
        run_job(tmp_path / "run", LosesTheReply, **job)
    first = Truth.load(tmp_path / "run/truth/a-r1.json")
    monkeypatch.setattr("defenses.dp_sgd.clipping._TOKENS_AT_ONCE", 1)
    (client,) = run_job(tmp_path / "run", resume=True, **job)["clients"]
    assert client["privacy"]["steps"] == 2
    assert Truth.load(tmp_path / "run/truth/a-r1.json").batches != first.batches
