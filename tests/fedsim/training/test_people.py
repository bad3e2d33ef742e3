"""How batches and clients tell a defense whose records are whose."""

import pytest
import torch

from fedsim import Batch, Client, Defense, Record, Training
from fedsim.data.records import with_ids
from fedsim.defense.rewriting import rewrite_record
from fedsim.training.batches import draw_batches, draw_records


def test_a_person_is_drawn_whole_and_as_often_as_any_other():
    persons = ["a"] * 40 + list("bcdefghij")
    training = Training(batch_size=2, steps=2000, sampling="poisson", by_person=True)
    drawn = [[persons[place] for place in batch] for batch in draw_records(persons, training, 1, seed=0)]
    assert {batch.count("a") for batch in drawn} == {0, 40}
    for person in "aj":
        assert sum(person in batch for batch in drawn) / 2000 == pytest.approx(0.2, abs=0.03)


def test_a_defense_that_counts_records_is_still_given_records():
    training = Training(batch_size=2, steps=20, sampling="poisson")
    assert draw_records(["a"] * 9, training, 1, seed=0) == draw_batches(9, training, 1, seed=0)


def test_rows_keep_their_persons():
    ids = torch.ones(5, 3, dtype=torch.long)
    batch = Batch(ids, ids, ids, persons=("a", "", "b", "a", ""))
    assert batch.rows_by_person() == [[0, 3], [1], [2], [4]]
    assert (batch[[3, 2]].persons, batch[2:].persons) == (("a", "b"), ("b", "a", ""))
    assert Batch(ids, ids, ids)[:2].rows_by_person() == [[0], [1]]


@pytest.mark.parametrize(("texts", "expected"), [("abc", (3, 3, "record")), ("aba", (3, 2, "record"))])
def test_a_client_counts_its_people(texts, expected):
    client = Client("a", 0).holding(with_ids([Record(text) for text in texts])).detached()
    assert (client.records, client.people, client.unit) == expected


def test_a_rewritten_record_keeps_its_person():
    class Anew(Defense):
        def rewrite(self, record, generator):
            return Record("other", record.label)

    assert rewrite_record([("anew", Anew())], 0, Record("text", id="2", person="1")).person == "1"
