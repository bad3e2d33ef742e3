"""What each family's file says, against transformers' own models."""

import json

import pytest
import torch
import transformers

from defenses.dp_sgd import DpSgd
from defenses.freeze_embeddings import FreezeEmbeddings
from defenses.lora import Lora
from fedsim import Client, InputError, Training
from fedsim.data.encoding import Encoded
from fedsim.models import trained_tensors
from fedsim.models.families import families, family_among, family_of
from fedsim.planning.model import read_checkpoint
from fedsim.training.batches import Batch
from fedsim.training.local import train_locally
from tests.fedsim.models.untrained import small_config

LISTED = [kind for family in families() if not family.is_causal for kind in family.model_types]
UNLISTED = ["ernie", "roformer", "data2vec-text"]
IDS = [5, 6, 7, 8]


def built(kind, head="Sequence", **options):
    torch.manual_seed(0)
    config = small_config(kind, vocab_size=20, **options)
    return getattr(transformers, f"AutoModelFor{head}Classification").from_config(config).eval()


def gradient(model):
    return train_locally(model, [Batch.of([Encoded(IDS, [1], [])], model)], Training(dropout=0), 0)


@pytest.mark.parametrize("kind", LISTED)
def test_every_path_names_a_module(kind):
    model = built(kind, position_biased_input=True, type_vocab_size=2)
    family = family_of(model.config)
    inner = (
        family.words,
        family.positions,
        family.token_types,
        family.embedding_norm,
        family.embedding_dropout,
        family.embedding_projection,
        family.relative_positions,
    )
    head = family.sequence_head
    paths = {*map(family.path, filter(None, inner)), *family.layer(0), head.hidden, head.output}
    assert not paths - {name for name, _ in model.named_modules(remove_duplicate=False)}
    assert built(kind, "Token").get_submodule(family.token_head).out_features == 2
    assert family_among(model.state_dict()) is family


@pytest.mark.parametrize("kind", LISTED)
def test_the_head_is_as_described(kind):
    model, seen = built(kind), []
    family = family_of(model.config)
    head = family.sequence_head
    model.get_submodule(head.hidden).register_forward_hook(lambda layer, inputs, output: seen.append(output))
    logits = model(torch.tensor([IDS])).logits
    activation = transformers.activations.ACT2FN[head.activation]
    norm = model.get_submodule(head.norm) if head.norm else torch.nn.Identity()
    torch.testing.assert_close(model.get_submodule(head.output)(norm(activation(seen[0]))), logits)
    in_head = {name.rpartition(".")[0] for name in model.state_dict() if family.is_in_head(name)}
    assert in_head == {head.hidden, head.output, head.norm} - {None}


@pytest.mark.parametrize("kind", LISTED + UNLISTED)
def test_training_gives_transformers_own_gradient(kind):
    model = built(kind)
    found, family = gradient(model), family_of(model.config)
    model.eval()(torch.tensor([IDS]), labels=torch.tensor([1])).loss.backward()
    wanted = {name: tensor.grad for name, tensor in model.named_parameters() if tensor.grad is not None}
    torch.testing.assert_close({name: found[name] for name in wanted}, wanted)
    assert found[family.word_table].any(1).nonzero()[:, 0].tolist() == IDS
    assert found[f"{family.output_layer(found)}.bias"].argmin() == 1


@pytest.mark.parametrize("kind", LISTED)
def test_only_the_named_key_biases_have_no_gradient(kind):
    model = built(kind, attention_bias=True)
    family = family_of(model.config)
    name, query = (f"{part}.bias" for part in (family.layer(0).key, family.layer(0).query))
    found = gradient(model)
    assert family.has_no_gradient(name) == bool(found[name].norm() < 1e-4 * found[query].norm())


@pytest.mark.parametrize("kind", LISTED)
def test_the_tunings_find_their_modules(kind):
    adapted, frozen = built(kind), built(kind)
    family = family_of(adapted.config)
    Lora().prepare(adapted)
    FreezeEmbeddings().prepare(frozen)
    assert gradient(adapted)[f"{family.layer(0).value}.lora_B.default.weight"].any()
    assert not any(map(family.is_embedding_table, trained_tensors(frozen)))


@pytest.mark.parametrize("kind", LISTED + UNLISTED)
@pytest.mark.parametrize("head", ["SequenceClassification", "MaskedLM"])
def test_dp_sgd_clips_each_records_own_gradient(kind, head):
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(small_config(kind, vocab_size=20)).eval()
    records = [
        Encoded(ids, [-100, 4, *[-100] * (len(ids) - 2)] if head == "MaskedLM" else [1], [])
        # As many records as tokens, so that a table of positions could pass for a batch.
        for ids in (IDS, [5, 9, 9, 8], [5, 3, 8], [5, 4, 6, 8])
    ]
    tensors, expected = list(trained_tensors(model).values()), 0
    for record in records:
        loss = model(torch.tensor([record.ids]), labels=torch.tensor([record.labels]).squeeze(1)).loss
        own = torch.cat(
            [each.flatten() for each in torch.autograd.grad(loss, tensors, materialize_grads=True)]
        )
        expected += 0.01 * own / own.norm() / 4
    training = DpSgd(noise_multiplier=0, max_grad_norm=0.01).configure(Training(dropout=0), Client("a", 50))
    found = train_locally(model, [Batch.of(records, model)], training, 0)
    assert (torch.cat([each.flatten() for each in found.values()]) - expected).norm() < 1e-3 * expected.norm()


def test_dropout_goes_off_where_a_family_keeps_its_rate_as_a_number():
    model = built("modernbert", attention_dropout=0.5)
    found = gradient(model)
    model.eval()(torch.tensor([IDS]), labels=torch.tensor([1])).loss.backward()
    torch.testing.assert_close(found, {name: tensor.grad for name, tensor in model.named_parameters()})


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("opt", "a decoder whose family has no file yet"),
        ("gemma", "a decoder whose family has no file yet"),
        ("t5", "which is an encoder-decoder"),
        ("vit", "which is no text encoder"),
        ("xlm", "an encoder whose family has no file yet"),
        ("homemade", "transformers has no model_type 'homemade'"),
    ],
)
def test_another_kind_of_model_is_refused_by_its_config_alone(tmp_path, kind, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    with pytest.raises(InputError, match=rf"{cause}.*docs/models\.md"):
        read_checkpoint(str(tmp_path))
