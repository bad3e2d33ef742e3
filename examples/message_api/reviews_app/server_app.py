"""The server. Lines that end in `# fedsim` are all that the audit adds."""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from safetensors.torch import save_file
from transformers import AutoTokenizer

from reviews_app.task import get_model
from strategies.audit import audit  # fedsim

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    model, strategy = get_model(config["model-name"]), FedAvg()
    tokenizer = AutoTokenizer.from_pretrained(config["model-name"])  # fedsim
    clients = {"batch_size": config["batch-size"], "lr": config["lr"]}  # fedsim
    out = config["audit-folder"]  # fedsim
    strategy = audit(strategy, model, tokenizer, out, steps=1, optimizer="sgd", **clients)  # fedsim
    result = strategy.start(grid, ArrayRecord(model.state_dict()), config["num-server-rounds"])
    save_file(result.arrays.to_torch_state_dict(), config["final-model"])
