"""Candidates and scores by person, with attacks whose scores are made up."""

from collections import Counter

import numpy as np
import pytest
from scipy.stats import hypergeom

from benchmarks.verdicts import row_of
from fedsim import NotApplicable
from fedsim.attack.candidates import draw_grant
from fedsim.attack.contract import TINY_MODEL
from fedsim.decision.decide import decide
from fedsim.decision.facts import ClientFacts
from fedsim.decision.leaks import mark_leaks
from fedsim.decision.reasons import Cause
from fedsim.models.hub import load_tokenizer
from fedsim.scoring.membership import score_membership
from fedsim.scoring.ranking import Ranking, joint_scores
from fedsim.store.attempts import Attempt
from fedsim.store.truth import TrueRecord, Truth


@pytest.fixture(scope="module")
def tokenizer():
    return load_tokenizer(TINY_MODEL)


def records(sizes, seed=0):
    """One list a person."""
    rng = np.random.default_rng(seed)
    return [
        [
            TrueRecord.bare(rng.integers(10, 140, 6).tolist()).model_copy(
                update={"id": f"{person}.{number}", "person": str(person)}
            )
            for number in range(size)
        ]
        for person, size in enumerate(sizes)
    ]


def flat(people):
    return [record for person in people for record in person]


def truth_of(trained, others):
    return Truth(batches=[trained], others=others, chance_batches=[])


def granted(truth):
    grant = draw_grant([[truth]], 32, per_token=False)
    return ([tuple(each.ids) for each in part] for part in (grant.candidates, grant.reference))


def scored(truth, score, tokenizer, candidates=None):
    candidates = candidates or next(granted(truth))
    attempt = Attempt.model_construct(candidates=candidates, scores=list(map(score, candidates)))
    return score_membership(attempt, [[truth]], tokenizer)


def decision(test):
    return decide(mark_leaks([row_of(test)]), facts=ClientFacts(rounds=[1]))


def ids_of(some):
    return {tuple(record.ids) for record in some}


def one_round(sizes, batch, seed):
    """A batch of records, so that whoever has more is more often in it."""
    everyone = flat(records(sizes, seed))
    shuffled = [everyone[place] for place in np.random.default_rng(seed).permutation(len(everyone))]
    return truth_of(shuffled[:batch], shuffled[batch:]), {tuple(each.ids): each.person for each in everyone}


def test_no_person_stands_on_both_sides_or_among_candidates_and_reference(tokenizer):
    truth, person = one_round([4] * 200, 60, seed=0)
    candidates, reference = granted(truth)
    trained, members = ids_of(truth.records), {each.person for each in truth.records}
    unused = Counter(person[ids] for ids in candidates if ids not in trained)
    assert trained <= set(candidates)
    assert members.isdisjoint(unused)
    assert {person[ids] for ids in reference}.isdisjoint({*members, *unused})
    assert np.mean(list(unused.values())) == pytest.approx(60 / len(members), abs=0.15)
    # A file may list them all the same.
    test = scored(truth, lambda ids: person[ids] in members, tokenizer, list(person))
    assert (test.members, test.non_members, test.auc) == (len(members), 200 - len(members), 1)


def test_where_everyone_has_a_record_in_the_update_nobody_is_left_to_compare_with():
    people = records([2] * 20)
    with pytest.raises(NotApplicable, match="every person"):
        list(granted(truth_of([each[0] for each in people], [each[1] for each in people])))


def test_a_person_is_confirmed_by_the_joint_evidence_of_their_records(tokenizer):
    people, rng = records([8] * 220), np.random.default_rng(1)
    truth, trained = truth_of(flat(people[:100]), flat(people[100:])), ids_of(flat(people[:100]))
    test = scored(truth, lambda ids: rng.normal(1.5 * (ids in trained)), tokenizer)
    # One record alone would confirm 20%.
    assert (test.members, len(test.records)) == (100, 800)
    assert test.tpr_at_1pct_fpr > 0.85


@pytest.mark.parametrize("correlation", [0, 0.5, 1])
def test_joint_scores_of_unused_people_have_one_spread_whatever_their_number_of_records(correlation):
    rng, sizes = np.random.default_rng(0), np.repeat([1, 3, 10], 800)
    rows = [
        5 + correlation**0.5 * rng.normal() + (1 - correlation) ** 0.5 * rng.normal(size=(size, 1))
        for size in sizes
    ]
    scores = joint_scores(rows, np.zeros(len(sizes), bool)).reshape(3, -1)
    assert scores.std(1) == pytest.approx([1] * 3, abs=0.1)
    assert scores.mean(1) == pytest.approx([0] * 3, abs=0.15)


def test_an_attack_that_only_knows_who_has_many_records_shows_no_leak(tokenizer):
    sizes = [1] * 150 + [8] * 50
    for seed in range(5):
        (truth, person), rng = one_round(sizes, 60, seed), np.random.default_rng(seed)
        test = scored(truth, lambda ids: sizes[int(person[ids])] + rng.exponential(), tokenizer)  # noqa: B023
        assert test.auc > 0.65
        assert decision(test).answer == "inconclusive"


@pytest.mark.parametrize("named", [True, False], ids=["with persons", "without"])
def test_copies_of_one_text_are_one_person_who_is_tested(tokenizer, named):
    (copied,), *people = records([1] * 201)
    copies = [copied.model_copy(update={"id": str(number)}) for number in range(40)]
    sides = [*flat(people[:160]), *copies], flat(people[160:])
    truth = truth_of(
        *([each if named else each.model_copy(update={"person": ""}) for each in side] for side in sides)
    )
    assert next(granted(truth)).count(tuple(copied.ids)) == 1
    found = []
    for lead in (0, 10):
        rng = np.random.default_rng(3)
        test = scored(truth, lambda ids: rng.normal() + lead * (list(ids) == copied.ids), tokenizer)  # noqa: B023
        found.append(decision(test))
    assert (test.members, found[0].answer, found[1].answer) == (161, "no leak found", "inconclusive")
    assert found[1].reasons[0].cause is Cause.MANY_RECORDS_STAND_OUT


def test_a_text_that_several_people_hold_is_no_candidate():
    people = records([2] * 30)
    stock = people[0][0]
    for person in people[1:]:
        person[0] = person[0].model_copy(update={"ids": stock.ids})
    candidates, _ = granted(truth_of(flat(people[:15]), flat(people[15:])))
    assert set(candidates) == ids_of(person[1] for person in people)


def test_a_large_client_is_sampled_and_its_riskiest_are_tested_without_entering_the_share(tokenizer):
    people = records([1] * 3400 + [3] * 100)
    trained, heavy = flat(people[:1500] + people[-50:]), ids_of(flat(people[-100:]))
    truth = truth_of(trained, flat(people[1500:-50]))
    candidates, reference = granted(truth)
    assert heavy <= set(candidates)
    assert len(reference) == 300
    exposed, rng = heavy & ids_of(trained), np.random.default_rng(0)
    test = scored(truth, lambda ids: rng.normal(10 * (ids in exposed)), tokenizer)
    assert (test.riskiest.members, test.riskiest.auc, test.people_trained) == (50, 1, 1550)
    assert 300 <= test.members < 303
    assert 900 < test.non_members <= 1000
    assert test.tpr_interval[0] < 50 / 1550 + 0.01 < test.tpr_interval[1] < 50 / 350
    assert decision(test).answer == "leaks"


def test_the_test_of_the_top_is_the_share_of_shuffles_among_peers_that_do_as_well():
    rng, peers = np.random.default_rng(0), np.arange(60) % 2
    scores, is_member = -np.arange(60.0)[:, None], (np.arange(60) < 4) | (rng.random(60) < 0.3 + 0.4 * peers)
    is_member[4] = False
    drawn = [is_member[peers == group].sum() for group in (0, 1)]
    expected = np.prod([hypergeom.pmf(2, 30, members, 2) for members in drawn])
    assert Ranking(scores, is_member, peers, np.ones(60)).top_p_value() == pytest.approx(expected)
