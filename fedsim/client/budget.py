"""What a deployed node holds to in all runs: the config that it first trained under, and its budget."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fedsim.base.errors import Refusal
from fedsim.defense.base import Client

# The digest of the config, the last of its rounds that the node has paid for, and whether it has replied.
_CONFIG, _LAST_ROUND, _HAS_REPLIED = "_config", "_last_paid_round", "_has_replied"


@dataclass(frozen=True)
class Limit:
    """For all runs on a ledger together."""

    epsilon: float
    delta: float


@contextmanager
def holding_to_config(client: Client, digest: str, is_own: bool) -> Iterator[None]:
    """For the block that makes a reply. After the first, only a config of the node's own may be another."""
    with client.exclusively():
        if client.recall(_CONFIG) != digest:
            if client.recall(_HAS_REPLIED) and not is_own:
                raise Refusal(
                    "the app's config differs from the one that it has trained under. Only a `config` in its "
                    "node config can replace that."
                )
            # A config's rounds are sized for an unspent budget.
            client.remember(_LAST_ROUND, client.rounds if client.account() else 0)
            client.remember(_CONFIG, digest)
        yield
        client.remember(_HAS_REPLIED, True)


@contextmanager
def paying(client: Client, limit: Limit | None) -> Iterator[None]:
    """For the block that makes a reply, which must not be sent if this raises.

    Without a limit, the budget is one pass over the config's rounds. Rounds need not cost the same, so each
    is paid for at most once.
    """
    with client.exclusively():
        account, paid = client.account(), client.recall(_LAST_ROUND) or 0
        if limit is None and client.round <= paid:
            raise Refusal(
                f"its budget for round {client.round} is spent. Only its own max-epsilon can allow more."
            )
        client.remember(_LAST_ROUND, max(paid, client.round))
        try:
            yield
        except BaseException:
            if client.account() == account:
                client.remember(_LAST_ROUND, paid)
            raise
        if limit and not _is_within(client, limit):
            # Whether it fits does not depend on the reply, which never leaves.
            client.book(account or {})
            client.remember(_LAST_ROUND, paid)
            raise Refusal(f"round {client.round} does not fit its max-epsilon and max-delta.")


def _is_within(client: Client, limit: Limit) -> bool:
    spent = client.account() or {}
    return (
        spent.get("epsilon") is not None
        and spent["epsilon"] <= limit.epsilon
        and spent["delta"] <= limit.delta
    )
