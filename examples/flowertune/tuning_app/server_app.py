"""The server. Lines that end in `# fedsim` are all that the audit adds."""

from flwr.app import ArrayRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from peft import get_peft_model_state_dict, set_peft_model_state_dict
from transformers import AutoTokenizer  # fedsim

from strategies.audit import audit  # fedsim
from tuning_app.models import get_model, training_arguments

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    model, strategy = get_model(config), FedAvg()
    tokenizer, out = AutoTokenizer.from_pretrained(config["model-name"]), config["audit-folder"]  # fedsim
    clients = {"training_arguments": training_arguments(config), "answers_only": True}  # fedsim
    strategy = audit(strategy, model, tokenizer, out, **clients)  # fedsim
    result = strategy.start(grid, ArrayRecord(get_peft_model_state_dict(model)), config["num-server-rounds"])
    set_peft_model_state_dict(model, result.arrays.to_torch_state_dict())
    model.save_pretrained(config["final-adapter"])
