"""The clients. Lines that end in `# fedsim` are all that the audit adds."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from transformers import PreTrainedModel

from fedsim import RecordTruth  # fedsim
from reviews_app.task import accuracy, get_model, load_batch, train_step

mods: list = []
mods.append(RecordTruth(name=lambda context: f"shop-{context.node_config['partition-id']}"))  # fedsim
app = ClientApp(mods=mods)


def received_model(message: Message, context: Context) -> PreTrainedModel:
    model = get_model(context.run_config["model-name"])
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model


@app.train()
def train(message: Message, context: Context) -> Message:
    config, model = context.run_config, received_model(message, context)
    seed = f"{context.node_config['partition-id']} {message.content['config']['server-round']}"
    train_step(model, load_batch(config["model-name"], config["batch-size"], seed), config["lr"])
    metrics = MetricRecord({"num-examples": config["batch-size"]})
    return Message(
        RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message
    )


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    batch = load_batch(context.run_config["model-name"], 16, f"{context.node_config['partition-id']} test")
    metrics = MetricRecord(
        {"num-examples": 16, "accuracy": accuracy(received_model(message, context), batch)}
    )
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
