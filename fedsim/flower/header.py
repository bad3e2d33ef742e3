"""The public statement that goes with every training reply."""

from flwr.app import ConfigRecord, Message

from fedsim.base.errors import RunError
from fedsim.base.options import Options
from fedsim.config.schema import PluginEntry
from fedsim.training.settings import Training

_RECORD = "fedsim"


class Header(Options):
    client: str
    training: Training
    # The defenses that ran, in their order.
    defenses: tuple[PluginEntry, ...] = ()
    bytes_sent: int = 0
    # Set by the server under secure aggregation, where the reply's arrays are the mean of the round's:
    # the standard deviation of the rounding error on an entry.
    rounding: float | None = None

    def attach(self, reply: Message) -> None:
        reply.content[_RECORD] = ConfigRecord({"header": self.model_dump_json()})

    @classmethod
    def read(cls, reply: Message) -> "Header":
        if _RECORD not in reply.content.config_records:
            raise RunError(f"The reply of node {reply.metadata.src_node_id} does not say which defenses ran.")
        return cls.model_validate_json(str(reply.content.config_records[_RECORD]["header"]))
