"""Plain mods in the client round, and defenses in another app, on real Flower messages."""

import pytest
import torch
from flwr.app import Array, ArrayRecord, Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from pydantic import PrivateAttr

from defenses.clip import Clip
from defenses.dp_sgd import DpSgd
from defenses.prune import Prune
from fedsim import Client, Defense, Training
from fedsim.client.round import ClientRound
from fedsim.defense.hooks import DefenseError
from fedsim.flower.arrays import to_array, to_record, view, views
from fedsim.flower.mods import Exchange
from tests.helpers import model_plan, train_message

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


def set_gradient(model, batch, generator):
    model.classifier.bias.grad = torch.tensor([3.0, 4.0])


@pytest.fixture(scope="module")
def chain():
    """Returns what is sent of the head's bias, which alone trains. It starts at 10."""
    model = model_plan().build().requires_grad_(False)
    model.classifier.bias.requires_grad_(True)

    def chain(mods, upload="gradients", gradient=set_gradient):
        weights = {"classifier.bias": SENT}
        exchange = Exchange(train_message(RecordDict({"arrays": to_record(dict(weights))})), CONTEXT)
        defenses = [
            (name, mod if isinstance(mod, Defense) else exchange.adapt(mod)) for name, mod in mods.items()
        ]
        training = Training(upload=upload, lr=1, gradient=gradient)
        reply = ClientRound(model, lambda _: [[]], training, Client("a", 1), 0, defenses).answer(weights)
        return reply.tensors["classifier.bias"].tolist()

    return chain


def values(reply):
    return views(reply.content["arrays"])["w"].tolist()


def squares(message, context, call_next):
    reply = call_next(message, context)
    reply.content["arrays"] = to_record(
        {name: each**2 for name, each in views(reply.content["arrays"]).items()}
    )
    return reply


def raises(message, context, call_next):
    call_next(message, context)
    raise KeyError("oops")


def hides_errors(message, context, call_next):
    try:
        return call_next(message, context)
    except Exception:
        return message


def plain_nan(message, context, call_next):
    reply = call_next(message, context)
    reply.content["arrays"] = to_record({"classifier.bias": torch.full((2,), torch.nan)})
    return reply


def test_defenses_and_plain_mods_apply_in_the_listed_order(chain):
    assert chain({"add": Add(), "times": Times()}) == [8, 10]
    assert chain({"times": Times(), "add": Add()}) == [7, 9]
    assert chain({"add": Add(), "squares": squares, "times": Times(), "again": squares}) == [1024, 2500]


def test_with_weights_a_defense_acts_on_the_difference(chain):
    assert chain({"clip": Clip(max_norm=1)}, "weights") == pytest.approx([9.4, 9.2])


@pytest.mark.parametrize(
    ("mod", "cause"),
    [
        (raises, "KeyError"),
        (Times(factor="nan"), "NaN"),
        (plain_nan, "NaN"),
        (lambda message, context, call_next: train(message, context), "without letting the client train"),
        (lambda message, context, call_next: None, "NoneType"),
        (lambda message, context, call_next: Message(Error(0, "no"), reply_to=message), "with an error"),
    ],
)
def test_a_broken_mod_is_named_and_nothing_is_sent(chain, mod, cause):
    with pytest.raises(DefenseError, match=f"^the defense 'broken'.*{cause}"):
        chain({"inner": Add(), "broken": mod, "outer": Prune(), "hides": hides_errors})


def test_a_training_error_is_not_blamed_on_a_defense(chain):
    with pytest.raises(ZeroDivisionError):
        chain({"add": Add(), "squares": squares}, gradient=lambda *_: 1 / 0)


def test_in_another_app_each_node_keeps_a_state_of_its_own():
    class Remembers(Defense):
        _sum: dict = PrivateAttr(default_factory=dict)

        def protect(self, update, generator):
            self._sum = {name: tensor + self._sum.get(name, 0) for name, tensor in update.items()}
            return self._sum

        def state_dict(self):
            return self._sum

        def load_state_dict(self, state):
            self._sum = state

    mod, (first, second) = Remembers(), (Context(1, node, {}, RecordDict(), {}) for node in (1, 2))
    sent = [values(mod(message(), context, train)) for context in (first, second, first)]
    assert sent == [[13, 14], [13, 14], [16, 18]]


def test_in_another_app_an_error_reply_passes_through():
    assert (
        Clip()(message(), CONTEXT, lambda sent, _: Message(Error(0, "no"), reply_to=sent)).error.reason
        == "no"
    )


def test_a_defense_is_a_mod_in_any_flower_app():
    app = ClientApp(mods=[Clip(max_norm=1)])
    app.train()(train)
    assert values(app(message(), CONTEXT)) == pytest.approx([10.6, 10.8])


def test_a_training_defense_refuses_an_app_that_would_ignore_it():
    with pytest.raises(RuntimeError, match=r"changes training.*fedsim\.client_round"):
        DpSgd()(message(), CONTEXT, train)


@pytest.mark.parametrize(
    "tensor", [torch.randn(3, 4), torch.randn(3, 4).T, torch.tensor(2.0), torch.zeros(0, 2), torch.arange(3)]
)
def test_the_quick_conversions_equal_flowers_own(tensor):
    assert to_array(tensor).data == Array(tensor.contiguous()).data
    assert torch.equal(view(Array(tensor)), tensor)
    assert torch.equal(ArrayRecord({"w": to_array(tensor)}).to_torch_state_dict()["w"], tensor)
