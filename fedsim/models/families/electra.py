"""ELECTRA."""

from fedsim.models.families._base import Head
from fedsim.models.families.bert import Bert


class Electra(Bert):
    model_types = ("electra",)
    prefix = "electra"
    sequence_head = Head("classifier.dense", "gelu", "classifier.out_proj")
    embedding_projection = "embeddings_project"
