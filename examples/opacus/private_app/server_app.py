"""The server. Lines that end in `# fedsim` are all that the audit adds."""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from transformers import AutoTokenizer  # fedsim

from private_app.task import get_model
from strategies.audit import audit  # fedsim

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    model, strategy = get_model(config["model-name"]), FedAvg()
    tokenizer = AutoTokenizer.from_pretrained(config["model-name"])  # fedsim
    sigma, norm = config["noise-multiplier"], config["max-grad-norm"]  # fedsim
    noise = {"name": "dp_sgd", "noise_multiplier": sigma, "max_grad_norm": norm}  # fedsim
    clients = {"batch_size": config["batch-size"], "lr": config["lr"], "defenses": [noise]}  # fedsim
    out = config["audit-folder"]  # fedsim
    strategy = audit(strategy, model, tokenizer, out, epochs=1, optimizer="adam", **clients)  # fedsim
    strategy.start(grid, ArrayRecord(model.state_dict()), config["num-server-rounds"])
