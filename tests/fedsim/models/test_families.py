"""What each family's file says, against transformers' own models."""

import pytest
import torch
import transformers

from defenses.freeze_embeddings import FreezeEmbeddings
from defenses.lora import Lora
from fedsim import InputError, Training
from fedsim.data.encoding import Encoded
from fedsim.models import trained_tensors
from fedsim.models.building import check_encoder
from fedsim.models.families import families, family_among, family_of
from fedsim.training.batches import Batch
from fedsim.training.local import train_locally
from tests.fedsim.models.untrained import small_config

LISTED = [kind for family in families() for kind in family.model_types]
UNLISTED = ["ernie", "roformer", "data2vec-text"]
DEBERTA = {
    "type_vocab_size": 2,
    "pooler_hidden_size": 32,
    "relative_attention": True,
    "pos_att_type": ["p2c"],
}
IDS = [5, 6, 7, 8]


def built(kind, head="Sequence"):
    torch.manual_seed(0)
    config = small_config(kind, vocab_size=20, **(DEBERTA if kind == "deberta-v2" else {}))
    return getattr(transformers, f"AutoModelFor{head}Classification").from_config(config).eval()


def gradient(model):
    return train_locally(model, [Batch.of([Encoded(IDS, [1], [])], model)], Training(dropout=0), 0)


@pytest.mark.parametrize("kind", LISTED)
def test_every_path_names_a_module(kind):
    model = built(kind)
    family = family_of(model.config)
    inner = (
        family.words,
        family.positions,
        family.token_types,
        family.embedding_norm,
        family.embedding_dropout,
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
    torch.testing.assert_close(model.get_submodule(head.output)(activation(seen[0])), logits)
    in_head = {name.rpartition(".")[0] for name in model.state_dict() if family.is_in_head(name)}
    assert in_head == {head.hidden, head.output}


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
    model = built(kind)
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


def test_a_decoder_is_refused_with_the_page_that_says_how_to_add_a_family():
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1)
    with pytest.raises(InputError, match=r"is a gpt2 model.*docs/models\.md"):
        check_encoder(transformers.AutoModelForSequenceClassification.from_config(config))
