"""ELECTRA."""

from fedsim.models.families._base import Head
from fedsim.models.families.bert import Bert


class Electra(Bert):
    model_types = ("electra",)
    prefix = "electra"
    sequence_head = Head("classifier.dense", "gelu", "classifier.out_proj")
    # Its embeddings may be narrower than its layers, and are then projected.
    computes_like_bert = False
