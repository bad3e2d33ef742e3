"""The clients. Lines that end in `# fedsim` are all that the audit adds."""

from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoTokenizer, Trainer

from fedsim import RecordTruth  # fedsim
from tuning_app.dataset import collate, load_examples
from tuning_app.models import get_model, training_arguments

mods: list = []
mods.append(RecordTruth(sensitive={"patterns": ["phone"]}))  # fedsim
app = ClientApp(mods=mods)


def trainer_for(message: Message, context: Context) -> Trainer:
    config, clinic = context.run_config, context.node_config["partition-id"]
    model, tokenizer = get_model(config), AutoTokenizer.from_pretrained(config["model-name"])
    set_peft_model_state_dict(model, message.content["arrays"].to_torch_state_dict())
    train, test = (
        load_examples(tokenizer, config["records"], f"{clinic} {part}") for part in ("train", "test")
    )
    return Trainer(model, training_arguments(config), collate, train_dataset=train, eval_dataset=test)


@app.train()
def train(message: Message, context: Context) -> Message:
    trainer = trainer_for(message, context)
    trainer.train()
    arrays = ArrayRecord(get_peft_model_state_dict(trainer.model))
    metrics = MetricRecord({"num-examples": len(trainer.train_dataset)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message: Message, context: Context) -> Message:
    trainer = trainer_for(message, context)
    metrics = MetricRecord(
        {"num-examples": len(trainer.eval_dataset), "loss": trainer.evaluate()["eval_loss"]}
    )
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
