"""The chain of mods, on real Flower messages."""

import pytest
import torch
from flwr.app import Array, ArrayRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from defenses.clip import Clip
from defenses.dp_sgd import DpSgd
from defenses.prune import Prune
from fedsim import Defense, Training
from fedsim.flower.arrays import to_array, to_record, view, views
from fedsim.flower.mods import Exchange, run_chain, train_message

CONTEXT = Context(1, 1, {}, RecordDict(), {})
SENT, REPLY = torch.tensor([10.0, 10.0]), torch.tensor([13.0, 14.0])


class Add(Defense):
    def protect(self, update, generator):
        return {name: tensor + 1 for name, tensor in update.items()}


class Times(Defense):
    factor: str = "2"

    def protect(self, update, generator):
        return {name: tensor * float(self.factor) for name, tensor in update.items()}


def message():
    return train_message(RecordDict({"arrays": to_record({"w": SENT})}))


def train(message, context):
    return Message(RecordDict({"arrays": to_record({"w": REPLY})}), reply_to=message)


def chain(mods, upload="gradients", train=train):
    return run_chain(list(mods.items()), Exchange(Training(upload=upload), 0), message(), CONTEXT, train)


def values(reply):
    return views(reply.content["arrays"])["w"].tolist()


def raises(message, context, call_next):
    call_next(message, context)
    raise KeyError("oops")


def hides_errors(message, context, call_next):
    reply = call_next(message, context)
    return train(message, context) if reply.has_error() else reply


def plain_nan(message, context, call_next):
    reply = call_next(message, context)
    reply.content["arrays"] = to_record({"w": torch.full((2,), torch.nan)})
    return reply


def test_defenses_apply_in_the_listed_order():
    assert values(chain({"add": Add(), "times": Times()})) == [28, 30]
    assert values(chain({"times": Times(), "add": Add()})) == [27, 29]


def test_with_weights_a_defense_acts_on_the_difference():
    assert values(chain({"clip": Clip(max_norm=1)}, "weights")) == pytest.approx([10.6, 10.8])


@pytest.mark.parametrize(
    ("mod", "cause"),
    [
        (raises, "KeyError"),
        (Times(factor="nan"), "NaN"),
        (plain_nan, "NaN"),
        (lambda message, context, call_next: train(message, context), "without letting the client train"),
        (lambda message, context, call_next: None, "NoneType"),
    ],
)
def test_a_broken_mod_is_named_and_nothing_is_sent(mod, cause):
    reply = chain({"inner": Add(), "broken": mod, "outer": Prune(), "hides": hides_errors})
    assert not reply.has_content()
    assert reply.error.reason.startswith("the defense 'broken'")
    assert cause in reply.error.reason


def test_a_training_error_is_not_blamed_on_a_defense():
    reason = chain({"add": Add()}, train=lambda *_: 1 / 0).error.reason
    assert reason.startswith("training raised ZeroDivisionError")


def test_a_defense_is_a_mod_in_any_flower_app():
    app = ClientApp(mods=[Clip(max_norm=1)])
    app.train()(train)
    assert values(app(message(), CONTEXT)) == pytest.approx([10.6, 10.8])


def test_a_training_defense_refuses_an_app_that_would_ignore_it():
    with pytest.raises(RuntimeError, match="changes training"):
        DpSgd()(message(), CONTEXT, train)


@pytest.mark.parametrize(
    "tensor", [torch.randn(3, 4), torch.randn(3, 4).T, torch.tensor(2.0), torch.zeros(0, 2), torch.arange(3)]
)
def test_the_quick_conversions_equal_flowers_own(tensor):
    assert to_array(tensor).data == Array(tensor.contiguous()).data
    assert torch.equal(view(Array(tensor)), tensor)
    assert torch.equal(ArrayRecord({"w": to_array(tensor)}).to_torch_state_dict()["w"], tensor)
