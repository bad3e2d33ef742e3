"""RoBERTa, XLM-R and CamemBERT."""

from fedsim.models import Model
from fedsim.models.families._base import Head
from fedsim.models.families.bert import Bert


class Roberta(Bert):
    model_types = ("roberta", "xlm-roberta", "camembert")
    prefix = "roberta"
    sequence_head = Head("classifier.dense", "tanh", "classifier.out_proj")

    def first_position(self, model: Model) -> int:
        """Positions count on from the padding token's id."""
        return model.config.pad_token_id + 1
