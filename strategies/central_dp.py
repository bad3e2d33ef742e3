"""Central differential privacy (McMahan et al., 2018) under any strategy that takes weights."""

from collections.abc import Iterable

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import DifferentialPrivacyClientSideFixedClipping, FedAvg, Strategy

from fedsim.config.schema import CentralDp
from fedsim.flower.private import KEY_CLIPPING_NORM
from strategies.wrapper import Aggregate, Wrapper


class NoisyMean(Wrapper):
    """Flower's noise goes on the plain mean of the replies, and `inner` sees nothing but that mean.

    The noise is sized for a mean of equal weights. Added after a server optimiser, it would bound nothing.
    """

    def __init__(self, inner: Strategy, settings: CentralDp, clients: int) -> None:
        super().__init__(inner)
        self._mean = DifferentialPrivacyClientSideFixedClipping(
            FedAvg(), settings.noise_multiplier, settings.clipping_norm, clients
        )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        config[KEY_CLIPPING_NORM] = self._mean.clipping_norm
        return super().configure_train(server_round, arrays, config, grid)

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> Aggregate:
        replies, equal = list(replies), MetricRecord({"num-examples": 1})
        for reply in replies:
            reply.content["metrics"] = equal
        # Each reply weighs more after a dropout, and the noise must grow with that.
        self._mean.num_sampled_clients = len(replies)
        mean = self._mean.aggregate_train(server_round, replies)[0]
        if mean is None:
            return None, None
        replies[0].content = RecordDict({"arrays": mean, "metrics": equal})
        return super().aggregate_train(server_round, replies[:1])
