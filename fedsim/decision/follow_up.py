"""Which captures need a further attack. Each function returns clients by their names in the run folder."""

from collections.abc import Collection, Sequence

from fedsim.decision.decide import decide_all
from fedsim.decision.reasons import Cause
from fedsim.store.attack_result import AttackResult
from fedsim.store.evidence import Kind


def beyond_reconstruction(results: Sequence[AttackResult]) -> set[str]:
    """Clients with an update that is defended, unread, or beyond the text attacks' reach."""

    def is_read(result: AttackResult) -> bool:
        update, reach = result.update, result.outcome.reach
        within_reach = reach and not result.is_beyond_reach and update.local_steps <= reach.steps
        return bool(result.leak == "text" and not update.defenses and within_reach)

    known = [each for each in results if each.size and each.size.tokens and not each.method.tests_membership]
    read = {(each.client, each.round) for each in known if is_read(each)}
    return {each.stored_as for each in known if (each.client, each.round) not in read}


def lacking_only_membership(results: Sequence[AttackResult]) -> set[str]:
    """Clients that would get `no leak found`, had a test of membership failed too."""
    return {
        result.stored_as
        for decision in decide_all(results).values()
        if not decision.leak and {each.cause for each in decision.reasons} == {Cause.MEMBERSHIP_UNTESTED}
        for result in decision.results
    }


def lacking_kinds(results: Sequence[AttackResult], kinds: Collection[Kind], attack: str) -> set[str]:
    """Clients on which no attack gave one of these kinds of output, and `attack` was not tried."""
    served = {each.stored_as for each in results if each.kind in kinds or each.attack == attack}
    return {each.stored_as for each in results} - served
