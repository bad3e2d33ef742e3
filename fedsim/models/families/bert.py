"""BERT, and the checkpoints that share its class, such as MiniLM and multilingual BERT."""

from fedsim.models import Model
from fedsim.models.families._base import Family, Head, Layer
from fedsim.models.families._block import Block


class Bert(Family):
    model_types: tuple[str, ...] = ("bert",)
    prefix = "bert"
    embeddings = "embeddings"
    words = "embeddings.word_embeddings"
    positions = "embeddings.position_embeddings"
    token_types: str | None = "embeddings.token_type_embeddings"
    embedding_norm = "embeddings.LayerNorm"
    embedding_dropout = "embeddings.dropout"
    layers = "encoder.layer"
    layer_parts = Layer(
        query="attention.self.query",
        key="attention.self.key",
        value="attention.self.value",
        attention_output="attention.output.dense",
        attention_norm="attention.output.LayerNorm",
        expand="intermediate.dense",
        activation="intermediate.intermediate_act_fn",
        contract="output.dense",
        output_norm="output.LayerNorm",
    )
    sequence_head = Head("bert.pooler.dense", "tanh", "classifier")
    token_head = "classifier"
    head_modules: tuple[str, ...] = ("pooler", "classifier")
    block: type[Block] | None = Block

    def first_position(self, model: Model) -> int:
        return 0
