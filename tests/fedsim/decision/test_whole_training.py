"""The pure decision on simulated scores: its error rates, rounds, observers, guarantees and the gate."""

import json
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.verdicts import at_the_ceiling, coverage, evidence_of, few_certain, no_signal, row_of, shifted
from fedsim import InputError
from fedsim.base.errors import GateTripped
from fedsim.decision.facts import ClientFacts
from fedsim.decision.gate import Gate
from fedsim.decision.leaks import mark_leaks
from fedsim.report.verdicts import describe_verdicts
from fedsim.store.attack_result import OBSERVERS
from fedsim.store.results import Guarantee, Results
from tests.helpers import changed

RNG = np.random.default_rng(0)
NOTHING, FAINT, PLAIN = (shifted(shift, 200, 300, RNG) for shift in (0, 0.5, 8))
BORDERLINE = NOTHING.model_copy(update={"p_value": 0.0019})
ROUNDS = [1, 2, 3]
FACTS = ClientFacts(rounds=ROUNDS, people=200, records=200)


def summed(evidence, observer="server", **keys):
    return changed(row_of(evidence, ROUNDS, observer=observer), **keys)


def words(**keys):
    """An attack on tokens in round 1, which found nothing unless `keys` say so."""
    (row,) = Results(attacks=[row_of(NOTHING, [1], summed=False)]).as_data()["attacks"]
    kind = {"id": "token_set", "attack": "token_set", "kind": "tokens", "tests_membership": False}
    scores = {"membership": None, "p_value": 0.5, "token_recovery": 30, "chance": {"token_recovery": 28}}
    return Results(attacks=[{**row, **kind, **scores, **keys}]).attacks[0]


def proved(ceiling=5.4, unit="person", observers=OBSERVERS, **facts):
    guarantee = Guarantee(epsilon=3, delta=1e-5, unit=unit, ceiling=ceiling)
    return replace(FACTS, guarantees=dict.fromkeys(observers, guarantee), **facts)


def judged(*rows, facts=FACTS):
    rows = mark_leaks(rows)
    return Results(attacks=rows, verdicts=describe_verdicts(rows, clients={"a": facts}))


def verdict(*rows, facts=FACTS):
    (only,) = judged(*rows, facts=facts).verdicts
    return only


def answers(*rows, facts=FACTS):
    return [each.verdict for each in verdict(*rows, facts=facts).observers.values()]


def test_five_certain_members_of_a_hundred_rule_out_no_leak_found():
    assert few_certain(21)["no leak found"] / 21 < 0.05


@pytest.mark.parametrize(("rounds", "trials"), [(1, 300), (10, 200), (100, 101)])
def test_without_a_signal_a_leak_is_rare_and_an_all_clear_usual(rounds, trials):
    found = no_signal(rounds, trials, scored=300)
    assert found["leaks"] < 0.01 * trials
    assert found["no leak found"] > 0.85 * trials


@pytest.mark.parametrize(
    ("shift", "members", "others"),
    [(0, 100, 20), (2, 100, 100), (4, 300, 150), (1, 100, 500), (2, 300, 1000)],
)
def test_the_interval_on_the_share_found_covers_the_truth(shift, members, others):
    assert coverage(shift, members, others, trials=100) >= 0.93


def test_the_interval_is_narrow_enough_to_use():
    low, high = shifted(2.326, 300, 1000, np.random.default_rng(1)).tpr_interval
    assert 0.3 < low < high < 0.7


@pytest.mark.parametrize(("others", "rate"), [(5, 16.67), (20, 4.76), (100, 0.99), (1000, 1.0)])
def test_the_stated_rate_of_false_alarms_is_the_true_one(others, rate):
    rng = np.random.default_rng(0)
    assert verdict(summed(shifted(0, 10, others, rng))).risk.false_alarms == rate


def test_fifteen_of_a_hundred_are_never_put_down_to_guessing():
    inside = np.append(np.linspace(-3, 2, 85), np.full(15, 9))
    only = verdict(summed(evidence_of(inside, np.linspace(-2, 2, 100), np.random.default_rng(0))), words())
    assert (only.verdict, only.risk.measured) == ("leaks", 15)
    assert (
        "15 of 100 tested people, where guessing confirms 1.0. That is more"
        in only.findings["membership"].summary
    )


def test_a_signal_among_the_riskiest_alone_is_a_leak():
    rng = np.random.default_rng(0)
    inside, outside = rng.normal(size=200), rng.normal(size=300)
    # Every fifth is among the riskiest. Their scores lie close together, in the middle of the others'.
    inside[4::5], outside[4::5] = rng.normal(0.02, 0.01, 40), rng.normal(0, 0.01, 60)
    test = evidence_of(inside, outside, rng)
    assert min(test.p_average, test.p_top) > 0.05
    assert verdict(summed(test)).verdict == "leaks"


NO_EVIDENCE = {
    "an attack on tokens": [words()],
    "the same on many rounds": [words(round=number) for number in range(1, 50)],
    "another test": [summed(NOTHING, id="other", attack="other")],
    "an unfair test": [summed(NOTHING, id="other", attack="other", cut_short=True, control=None)],
    "tests of single rounds": [row_of(NOTHING, [number], summed=False) for number in ROUNDS],
    "other observers": [summed(NOTHING, observer) for observer in OBSERVERS[1:]],
    "a skipped attack": [words(status="skipped", kind=None, scored=False, tokens=None)],
}


@pytest.mark.parametrize("more", NO_EVIDENCE)
@pytest.mark.parametrize(
    ("evidence", "answer"), [(BORDERLINE, "leaks"), (NOTHING, "no leak found")], ids=["leak", "none"]
)
def test_what_finds_nothing_never_weakens_a_verdict(evidence, answer, more):
    own, rows = summed(evidence), NO_EVIDENCE[more]
    assert [verdict(*each).verdict for each in ([own], [own, *rows], [*rows, own])] == [answer] * 3


@pytest.mark.parametrize("rounds", [1, 4, 12, 100])
def test_more_rounds_of_the_same_evidence_keep_a_leak(rounds):
    sent = range(1, rounds + 1)
    rows = [row_of(BORDERLINE, [number], summed=False) for number in sent]
    assert verdict(*rows, facts=ClientFacts(rounds=sent)).verdict == "leaks"


def test_an_all_clear_needs_one_test_of_all_rounds_together():
    single = [row_of(NOTHING, ROUNDS[:number], summed=False) for number in ROUNDS]
    assert verdict(single[0], facts=ClientFacts(rounds=[1])).verdict == "no leak found"
    for rows in (single[:1], single, [row_of(NOTHING, [1, 2]), single[2]]):
        only = verdict(*rows)
        assert (only.verdict, only.untested) == (
            "inconclusive",
            ["No test of membership covered the whole training."],
        )
        assert "all its rounds together" in only.reasons[0]
    assert "does not tell in which rounds" in verdict(summed(NOTHING), facts=ClientFacts()).reasons[0]


def test_a_skipped_attack_is_listed_as_not_tested():
    only = verdict(summed(NOTHING), *NO_EVIDENCE["a skipped attack"])
    assert only.untested == ["token_set was skipped on its update in round 1."]


def test_a_leak_counts_for_every_observer_who_sees_more():
    assert answers(summed(NOTHING), summed(PLAIN, "released")) == ["leaks"] * 3
    assert answers(summed(PLAIN), summed(NOTHING, "released")) == ["leaks", "inconclusive", "no leak found"]
    only = verdict(summed(NOTHING), summed(PLAIN, "released"))
    assert only.reasons[0].startswith("From the released model, confirm told whose")
    assert (only.risk.measured, only.findings["membership"].verdict) == (100, "leaks")
    assert (
        only.model_dump(exclude={"client", "observer", "observers", "setting"})
        == only.observers["server"].model_dump()
    )


def test_an_untested_observer_is_inconclusive_unless_it_stands_between_two_all_clears():
    only = verdict(summed(NOTHING))
    assert [each.verdict for each in only.observers.values()] == [
        "no leak found",
        "inconclusive",
        "inconclusive",
    ]
    assert (only.observers["released"].reasons, only.observers["released"].risk) == (
        ["Nothing tested what this observer can learn."],
        None,
    )
    assert answers(summed(NOTHING), summed(NOTHING, "released")) == ["no leak found"] * 3
    rows = mark_leaks([summed(NOTHING, contributors=["a", "b"]), summed(NOTHING, "released")])
    behind_a_mean = describe_verdicts(rows, clients={"a": FACTS})[0]
    assert [each.verdict for each in behind_a_mean.observers.values()][:2] == [
        "no leak found",
        "inconclusive",
    ]


def test_the_servers_success_is_the_control_of_the_released_model():
    bare = {"defenses": [], "control": None, "noise_share": 0}
    released = summed(NOTHING, "released", **bare)
    assert answers(summed(PLAIN, **bare), released)[2] == "no leak found"
    assert answers(summed(NOTHING, **bare), released) == ["inconclusive"] * 3
    few = summed(shifted(0, 4, 300, np.random.default_rng(1)), "released", noise_share=1)
    assert answers(summed(PLAIN), few)[2] == "inconclusive"
    # As in the folder of one model: no server, and a control of its own.
    alone = answers(summed(NOTHING, "released", defenses=[]))
    assert alone == ["inconclusive", "inconclusive", "no leak found"]
    # A run that was resumed from a format without sums has them for its last rounds only.
    assert answers(summed(NOTHING, "released", pooled_rounds=[2, 3]))[2] == "inconclusive"


def test_a_ceiling_within_the_limit_passes_even_with_a_faint_signal():
    assert verdict(summed(FAINT)).verdict == "leaks"
    found = judged(summed(FAINT), words(p_value=1e-6), facts=proved())
    (only,) = found.verdicts
    assert [each.verdict for each in (*only.observers.values(), *only.findings.values())] == [
        "within limit"
    ] * 7
    assert (only.guarantee.ceiling, only.leak, only.doubts, found.false_claims) == (5.4, None, [], [])
    assert "faint signal" in only.reasons[2]
    Gate(on_leak=True).apply(found)
    assert answers(facts=proved(10)) == ["within limit"] * 3


@pytest.mark.parametrize(
    ("facts", "why"),
    [
        (proved(10.01), "above the `risk_limit` of 10"),
        (proved(risk_limit=5), "above the `risk_limit` of 5"),
        (proved(unit="record", records=240), "for one record"),
        (proved(unit="record", people=None, records=None), "for one record"),
    ],
)
def test_without_such_a_proof_the_three_verdicts_keep_their_meaning(facts, why):
    found = [verdict(*rows, facts=facts) for rows in ([summed(FAINT)], [summed(NOTHING)], [])]
    assert [each.verdict for each in found] == ["leaks", "no leak found", "inconclusive"]
    assert all(why in each.reasons[-1] for each in found)


def test_a_guarantee_for_a_record_serves_people_who_have_one_each():
    assert verdict(summed(FAINT), facts=proved(unit="record")).verdict == "within limit"
    with_copies = replace(proved(unit="record", records=240), unit="record")
    assert verdict(summed(FAINT), facts=with_copies).verdict == "within limit"


def test_a_floor_above_the_ceiling_refutes_the_claim():
    rng = np.random.default_rng(0)
    # With 30 unused people, only the AUC can show it. With half the members certain, only the count can.
    certain = rng.normal(size=200) + 50 * (np.arange(200) < 100)
    for evidence in (shifted(8, 200, 30, rng), evidence_of(certain, rng.normal(size=1000), rng)):
        found = judged(summed(evidence), facts=proved())
        (claim,) = found.false_claims
        assert "ceiling of 5.4 in 100 people, but from its updates over 3 rounds" in claim
        assert [each.verdict for each in found.verdicts[0].observers.values()] == [
            "leaks",
            *["inconclusive"] * 2,
        ]
    assert judged(summed(PLAIN), facts=proved(20)).false_claims
    assert not judged(summed(PLAIN), facts=proved(unit="record", records=240)).false_claims
    assert not judged(summed(PLAIN.model_copy(update={"unlike": True})), facts=proved()).false_claims


@pytest.mark.parametrize("ceiling", [1.2, 10])
def test_the_best_possible_attack_does_not_refute_a_sound_mechanism(ceiling):
    assert at_the_ceiling(ceiling, trials=8) == {"within limit": 8}


def test_people_whom_sampling_left_out_count_beside_the_ceiling():
    only = verdict(summed(PLAIN), facts=proved(people=10_000))
    assert (only.verdict, only.risk.measured, only.risk.share_drawn) == ("within limit", 2.98, 0.02)
    assert verdict(summed(PLAIN), facts=replace(FACTS, people=10_000)).risk.measured == 100


def test_a_mean_refutes_only_what_holds_for_all_its_clients():
    rows = mark_leaks([summed(PLAIN, contributors=["a", "b"])])
    half = proved(people=100)
    for other, is_refuted in ((half, True), (replace(half, guarantees={}), False)):
        first, _ = describe_verdicts(rows, clients={"a": half, "b": other})
        assert (first.verdict, bool(first.refutation)) == ("leaks", is_refuted)


@pytest.mark.parametrize(
    ("row", "facts", "answer"),
    [
        (words(p_value=1e-6, token_recovery=90), proved(), "leaks"),
        (words(proven=True), proved(), "leaks"),
        (words(kind="text", p_value=1e-6, rougeL=90), proved(), "leaks"),
        (words(certified=[True]), proved(), "inconclusive"),
        (
            words(control={**dict(row_of(NOTHING).control), "false_claim": "It lies."}),
            proved(),
            "inconclusive",
        ),
        (words(), proved(refutation="its canaries show more"), "inconclusive"),
    ],
    ids=["words", "a proof", "text", "a proof without the truth", "a false claim", "canaries"],
)
def test_what_else_contradicts_a_guarantee(row, facts, answer):
    assert answers(summed(NOTHING), row, facts=facts) == [answer, "inconclusive", "inconclusive"]


def test_the_gate_goes_by_the_observer_that_it_is_given():
    central = proved(observers=OBSERVERS[1:])
    found = judged(
        summed(PLAIN), words(proven=True, token_recovery=100), summed(FAINT, "released"), facts=central
    )
    assert [each.verdict for each in found.verdicts[0].observers.values()] == ["leaks", *["within limit"] * 2]
    assert not found.false_claims
    with pytest.raises(GateTripped, match="a leaks"):
        Gate.parse([], False, True).apply(found)
    for observer in OBSERVERS[1:]:
        Gate.parse(["auc=0.8", "token_recovery=50"], False, True, observer).apply(found)
        with pytest.raises(
            GateTripped, match=f"--observer {observer}.\nconfirm on a, all rounds: auc is 0.6"
        ):
            Gate.parse(["auc=0.55"], False, False, observer).apply(found)
    with pytest.raises(GateTripped, match="Nothing tested"):
        Gate(on_leak=True, observer="released").apply(judged(summed(NOTHING)))
    with pytest.raises(InputError, match="Did you mean 'released'"):
        Gate.parse([], False, True, "release")


@pytest.mark.parametrize(
    ("rounds", "answer"), [(0, "inconclusive"), (1, "no leak found"), (2, "inconclusive")]
)
def test_a_stored_all_clear_of_an_earlier_format_stands_only_for_one_round(tmp_path, rounds, answer):
    file, replies = tmp_path / "results.json", {"a": {"defenses": [], "bytes_sent": 1}}
    stored = {
        "format": 3,
        "rounds": [{"round": number + 1, "replies": replies} for number in range(rounds)],
        "verdicts": [{"client": "a", "verdict": "no leak found", "reasons": []}],
    }
    file.write_text(json.dumps(stored))
    (only,) = Results.load(file).verdicts
    assert [each.verdict for each in (only, *only.observers.values())] == [
        answer,
        answer,
        *["inconclusive"] * 2,
    ]


def test_a_redacted_copy_keeps_every_observers_verdict_and_risk():
    found = judged(summed(FAINT), facts=proved())
    copy, original = (each.as_data()["verdicts"][0] for each in (found.without_private_text(), found))
    for key in ("verdict", "risk", "guarantee", "reasons"):
        assert [each[key] for each in copy["observers"].values()] == [
            each[key] for each in original["observers"].values()
        ]
