"""The clients. Lines that end in `# fedsim` are all that the audit adds."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch.utils.data import TensorDataset
from transformers import PreTrainedModel

from fedsim import RecordTruth  # fedsim
from private_app.task import accuracy, get_model, load_reviews, train_epoch

mods: list = []
mods.append(RecordTruth(name=lambda context: f"shop-{context.node_config['partition-id']}"))  # fedsim
app = ClientApp(mods=mods)


def model_and_data(message: Message, context: Context, part: str) -> tuple[PreTrainedModel, TensorDataset]:
    config, weights = context.run_config, message.content["arrays"].to_torch_state_dict()
    model = get_model(config["model-name"])
    model.load_state_dict({name.removeprefix("_module."): tensor for name, tensor in weights.items()})
    seed = f"{context.node_config['partition-id']} {part}"
    return model, load_reviews(config["model-name"], config["records"], seed)


@app.train()
def train(message: Message, context: Context) -> Message:
    model, reviews = model_and_data(message, context, "train")
    arrays = ArrayRecord(train_epoch(model, reviews, context.run_config).state_dict())
    metrics = MetricRecord({"num-examples": len(reviews)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    model, reviews = model_and_data(message, context, "test")
    metrics = MetricRecord({"num-examples": len(reviews), "accuracy": accuracy(model, reviews)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
