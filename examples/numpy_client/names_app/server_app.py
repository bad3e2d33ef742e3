"""The server. Lines that end in `# fedsim` are all that the audit adds."""

from flwr.app import Context
from flwr.common import NDArrays, ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from safetensors.numpy import save_file
from transformers import AutoTokenizer

from names_app.task import get_model, get_weights
from strategies.audit import audit  # fedsim


def server_fn(context: Context) -> ServerAppComponents:
    config = context.run_config
    model = get_model(config["model-name"])

    def save(server_round: int, arrays: NDArrays, _: dict) -> None:
        save_file({str(place): array for place, array in enumerate(arrays)}, config["final-model"])

    strategy = FedAvg(
        initial_parameters=ndarrays_to_parameters(get_weights(model)),
        on_fit_config_fn=lambda server_round: {"round": server_round},
        evaluate_fn=save,
    )
    tokenizer = AutoTokenizer.from_pretrained(config["model-name"])  # fedsim
    clients = {"batch_size": 1, "epochs": 1, "optimizer": "sgd", "lr": config["lr"]}  # fedsim
    out = config["audit-folder"]  # fedsim
    strategy = audit(strategy, model, tokenizer, out, rounds=[2], dropout=False, **clients)  # fedsim
    return ServerAppComponents(strategy=strategy, config=ServerConfig(config["num-server-rounds"]))


app = ServerApp(server_fn=server_fn)
