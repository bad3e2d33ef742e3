import pytest

from fedsim.data.encoding import as_given, encode
from fedsim.data.records import Record
from tests.fedsim.data.test_clients import ROWS, load

START = "-DOCSTART- O\n\n"
SENTENCE = "Anna B-PER\nleft O\n\n"
OTHER = "Oslo B-LOC\nwon O\n\n"


def records_of(federation):
    return [record for client in federation.clients for part in client.splits for record in part]


@pytest.mark.parametrize(("seed", "partition"), [(0, None), (1, 4), (2, {"by": "site"})])
def test_an_id_is_the_position_in_the_source_however_that_is_divided(write, seed, partition):
    records = records_of(load(seed=seed, a={"path": write(ROWS), "partition": partition}))
    assert {each.id: each.text for each in records} == {str(n): row["text"] for n, row in enumerate(ROWS, 1)}


def test_canaries_and_spare_records_have_ids_of_their_own():
    federation = load("ner", a={"path": "builtin:legal", "sensitive": {"canaries": 3}})
    records = records_of(federation) + federation.clients[0].spare
    assert len({each.id for each in records}) == len({each.person for each in records}) == 405 + 3 + 200


def spacy_document(*words):
    return {"paragraphs": [{"sentences": [{"tokens": [{"orth": word, "ner": "O"}]} for word in words]}]}


@pytest.mark.parametrize(
    ("content", "persons"),
    [
        ("Anna left.\nTom came.\nAnna left.\n", "121"),
        (START + SENTENCE + OTHER + START + SENTENCE, "113"),
        (SENTENCE + OTHER + START + SENTENCE, "113"),
        (START + SENTENCE + OTHER + SENTENCE, "121"),
        ([spacy_document("Yes", "No"), spacy_document("Yes")], "113"),
    ],
    ids=["copies", "documents", "marks between documents", "one mark for the file", "spaCy"],
)
def test_a_person_is_a_document_or_else_a_text(read, content, persons):
    records = read(content).records
    assert [each.id for each in records] == list("123")
    assert [each.person for each in records] == list(persons)


def test_id_and_person_reach_the_client_and_its_batches(read, tokenizers_by_language):
    stored = read("Anna left.\nAnna left.\n").records[1].to_json()
    tokenizer = tokenizers_by_language["en"]
    encoded = encode([Record.from_json(stored)], tokenizer, task="mlm", labels=[], max_length=8)
    (masked,) = as_given(encoded, tokenizer, "mlm", 0)
    assert (masked.id, masked.person) == ("2", "1")
