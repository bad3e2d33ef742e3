"""The control: what the server would have captured from the same batches, had no defense run.

It is made from the truth, so it lies apart from captures/, and serves only as a test of the attacks.
"""

from fedsim.attack.claims import claim_fault
from fedsim.attack.observation import CaptureFolder, Observation, Wanted, everything
from fedsim.base.files import write_json
from fedsim.base.plugins import is_shipped, short_name
from fedsim.base.seeds import derive_seed
from fedsim.base.tensors import choose_device
from fedsim.client.round import ClientRound
from fedsim.defense.agreed import AgreedModel
from fedsim.defense.base import Client, Defense, Tuning
from fedsim.models import Model, trained_tensors
from fedsim.models.adapters import merge_adapters
from fedsim.store.captures import CaptureWriter, Sender, Sent
from fedsim.store.folder import RunFolder
from fedsim.store.truth import Truth, read_truth
from fedsim.training.settings import Training


def write_control(folder: RunFolder, load_code: bool, device: str, wanted: Wanted = everything) -> bool:
    """False if no capture that is wanted is both defended and has its truth."""
    captures = CaptureFolder(folder.captures, load_code)
    plan = captures.plan
    # A tuning that has changed the model past undoing stays in the control.
    if all(isinstance(tuning, Tuning) and tuning.undoable for tuning in map(captures.load, plan.tunings)):
        plan = plan.model_copy(update={"tunings": ()})
    writer, stored = CaptureWriter(folder.control.captures, plan.run_id), dict[str, Sent]()
    for observation in filter(wanted, captures.observations()):
        defended = observation.defenses or observation._capture.uneven_defenses
        for client in observation.contributors if defended else ():
            truth = read_truth(folder, [client], observation.round)
            if truth and truth.records and all(record.labels for record in truth.records):
                _write_capture(folder.control, writer, stored, plan, observation, client, truth, device)
    return bool(stored)


def _write_capture(
    control: RunFolder,
    writer: CaptureWriter,
    stored: dict[str, Sent],
    plan: AgreedModel,
    observation: Observation,
    client: str,
    truth: Truth,
    device: str,
) -> None:
    """`stored` has the control's weights so far, by the `weights_id` of those that they stand for."""
    training = truth.undefended or _without_defenses(observation)
    batches = [[record.unchanged() for record in batch] for batch in truth.batches if batch][: training.steps]
    training = training.replace(steps=len(batches), batch_size=max(map(len, batches)))
    count = sum(map(len, batches))
    model = _model_for(observation, untune=plan != observation._folder.plan)
    if not stored:
        writer.write_model(plan, model, observation.tokenizer)
    weights = observation.weights_id
    if weights not in stored:
        stored[weights] = writer.write_sent(observation.round, trained_tensors(model), observation.tampered)
    # fedsim's own are held to their claims by its tests.
    plug_ins = [
        (short_name(entry.name), observation._folder.load(entry))
        for entry in observation.defenses
        if not is_shipped("defense", entry.name)
    ]
    is_difference = bool(plug_ins) and training.upload == "weights"
    start = {
        name: tensor.detach().clone() for name, tensor in trained_tensors(model).items() if is_difference
    }
    model.to(choose_device(device))
    encoded = [[record.encoded() for record in batch] for batch in batches]
    seed, stand_in = derive_seed(plan.seed, "control", client), Client(client, count, observation.round)
    sent = (
        ClientRound(model, lambda _: encoded, training, stand_in, seed).answer(trained_tensors(model)).tensors
    )
    chance = [batch[:count] for batch in truth.chance_batches]
    Truth(batches=batches, chance_batches=chance, others=[each.unchanged() for each in truth.others]).save(
        control.truth(client, observation.round)
    )
    sender = Sender(client, training, plan.tunings, count)
    writer.write_reply(stored[weights], [sender], sent)
    if plug_ins:
        update = {name: tensor - start.get(name, 0) for name, tensor in sent.items()}
        fault = claim_fault(plug_ins, update, observation.training, observation._folder.plan)
        write_json(control.claim(client, observation.round), {"fault": fault})


def _without_defenses(observation: Observation) -> Training:
    """Where the truth does not say how the client would have trained."""
    training = observation.training.replace(sampling="shuffle", published={})
    for defense in map(observation._folder.load, observation.defenses):
        if isinstance(defense, Defense):
            training = training.replace(**defense.plain_training)
    return training


def _model_for(observation: Observation, untune: bool) -> Model:
    model = observation.model()
    if untune:
        merge_adapters(model)
    for name, tensor in model.named_parameters():
        tensor.requires_grad_(untune or name in observation._capture.tensors)
    return model
