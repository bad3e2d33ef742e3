"""Checking that the model under audit is the one that peft makes of the user's adapter."""

import copy

import torch

from fedsim.base.errors import InputError
from fedsim.base.seeds import derive_seed, seeded
from fedsim.defense.agreed import AgreedModel
from fedsim.models import Model
from fedsim.models.adapters import adapter_tensors, open_with_peft, refusal
from fedsim.models.building import blank_model, load_encoder
from fedsim.models.families import family_of


@torch.no_grad()
def check_adapter(plan: AgreedModel, model: Model) -> list[str]:
    """Refuses the adapter unless the model, as attacks rebuild it, gives peft's logits. Returns warnings."""
    if not (folder := plan.adapter_folder):
        return []
    theirs, random, _ = load_encoder(plan.name, plan.task, plan.labels, plan.seed)
    if model.config.vocab_size > theirs.config.vocab_size >= len(plan.tokenizer()):
        raise InputError(
            f"The adapter in {folder} has more tokens than '{plan.name}', and no tokenizer with them. Save"
            " that beside the adapter."
        )
    # Under another seed than the plan's, which shows an initialisation that draws at random.
    with seeded(derive_seed(plan.seed, "adapter check")):
        theirs = open_with_peft(theirs, folder)
        ids = torch.randint(model.config.vocab_size, (2, 8))
        try:
            rebuilt = blank_model(copy.deepcopy(model.config), plan.task)
            plan.tune(rebuilt)
            rebuilt.load_state_dict(model.state_dict())
            logits, expected = (each.eval()(input_ids=ids).logits for each in (rebuilt, theirs))
        except Exception as error:
            raise refusal(folder, f"attacks could not rebuild its model: {error}") from error
    # peft gives a prompt's virtual tokens logits too.
    if not torch.allclose(logits, expected[:, -logits.shape[1] :], rtol=1e-4, atol=1e-5):
        raise refusal(folder, "two loads of it give different logits")
    held = adapter_tensors(folder)
    random_tensors = [name for name in random if name not in held]
    if plan.labels and not family_of(model.config).output_layer(held):
        head = "a new, random one" if random_tensors else f"that of '{plan.name}'"
        return [f"The adapter in {folder} holds no head, so {head} is trained and audited."]
    return [
        f"Neither the adapter in {folder} nor '{plan.name}' holds {name}, so it starts at random."
        for name in random_tensors[:1]
    ]
