"""Which clients a further attack could tell something about. Each function returns their names."""

from collections.abc import Collection, Sequence

from fedsim.base.plugins import short_name
from fedsim.decision.decide import decide_all
from fedsim.decision.reasons import Cause
from fedsim.store.attack_result import SERVER, AttackResult
from fedsim.store.evidence import Kind
from fedsim.store.results import INCONCLUSIVE, LEAKS, Results


def with_verdict(results: Results, observer: str, answer: str) -> set[str]:
    return {each.client for each in results.verdicts if each.observers[observer].verdict == answer}


def leaking(results: Results) -> set[str]:
    return with_verdict(results, SERVER, LEAKS)


def undecided(results: Results, observer: str = SERVER) -> set[str]:
    return with_verdict(results, observer, INCONCLUSIVE)


def _ran(results: Sequence[AttackResult], observer: str) -> list[AttackResult]:
    return [each for each in results if each.update.observer == observer and each.outcome.status != "skipped"]


def _clients(results: Sequence[AttackResult]) -> set[str]:
    return {name for each in results for name in each.update.contributors}


def read_in_full(results: Sequence[AttackResult]) -> set[str]:
    """Clients whose every attacked update is undefended, within a text attack's reach, and was read."""

    def is_read(result: AttackResult) -> bool:
        update, reach = result.update, result.outcome.reach
        within_reach = reach and not result.is_beyond_reach and update.local_steps <= reach.steps
        return bool(result.leak == "text" and not update.defenses and within_reach)

    known = [each for each in _ran(results, SERVER) if each.size and each.size.tokens and each.outcome.reach]
    read = {(each.client, each.round) for each in known if is_read(each)}
    return _clients(known) - _clients([each for each in known if (each.client, each.round) not in read])


def leaking_but_unread(results: Results, attack: str) -> set[str]:
    """Clients that leak, and of whose text this attack read nothing where it applied."""
    tried = [
        each
        for each in _ran(results.attacks, SERVER)
        if each.method.attack == short_name(attack) and each.text
    ]
    return leaking(results) & _clients(tried) - _clients([each for each in tried if each.leak == "text"])


def confirmed(results: Sequence[AttackResult], observer: str = SERVER) -> set[str]:
    """Clients whose records a test of membership has told from others."""
    return _clients([each for each in _ran(results, observer) if each.membership and each.leak])


def served(results: Sequence[AttackResult], observer: str, kinds: Collection[Kind]) -> set[str]:
    """Clients on which an attack gave one of these kinds of output."""
    return _clients([each for each in _ran(results, observer) if each.kind in kinds])


def lacking_only_membership(results: Results) -> set[str]:
    """Clients that would get `no leak found`, had a test of membership failed too."""
    return {
        client
        for (observer, client), decision in decide_all(results.attacks).items()
        if observer == SERVER
        and not decision.leak
        and {each.cause for each in decision.reasons} == {Cause.MEMBERSHIP_UNTESTED}
    }
