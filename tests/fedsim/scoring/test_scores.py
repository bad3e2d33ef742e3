import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim.data.encoding import encode
from fedsim.data.records import PAIR_SEPARATOR, Entity, Record
from fedsim.models.hub import load_tokenizer
from fedsim.models.text import text_ids
from fedsim.scoring.rouge import common_subsequences, rouge
from fedsim.scoring.scores import Scorer
from fedsim.store.truth import TrueRecord, Truth
from tests.helpers import TINY

FIRST = Record("Anna Berg weighs 70 kg", "x", (Entity(0, 9, "name"), Entity(17, 22, "weight")))
SECOND = Record("the court met today", "x")


def scorer(records, others=(), model=TINY, max_length=32):
    tokenizer = load_tokenizer(model)
    encoded = encode(records, tokenizer, task="classification", labels=["x"], max_length=32)
    draws = [[text_ids(text, tokenizer) for text in draw] for draw in others]
    return Scorer(
        [Truth(batches=[list(map(TrueRecord.of, records, encoded))], chance_batches=draws)],
        tokenizer,
        max_length,
    )


def score(records, texts, **options):
    own = scorer(records, **options)
    found = own.score_records([text_ids(text, own.tokenizer) for text in texts]).model_dump()
    return found | found["scores"]


def test_the_truth_in_any_order_case_and_spacing_scores_100():
    scores = score([FIRST, SECOND], ["[CLS] THE court  met today [SEP]", "anna berg weighs 70 kg [PAD]"])
    names = ("rouge1", "rouge2", "rougeL", "nerr", "token_recovery", "token_precision", "exact")
    assert [scores[name] for name in names] == [100] * 7
    assert scores["crosstalk"] == 0


@pytest.mark.parametrize("model", ["google-bert/bert-base-chinese", TINY])
def test_identical_chinese_strings_score_100(model):
    text = "患者王明，身高170厘米，确诊高血压。"
    scores = score([Record(text, "x", (Entity(2, 4, "name"),))], [text], model=model)
    assert [scores[name] for name in ("rouge1", "rouge2", "rougeL", "nerr", "exact")] == [100] * 5


def test_chinese_is_scored_by_character():
    assert rouge("高血压病", "高血糖病") == pytest.approx({"rouge1": 3 / 4, "rouge2": 1 / 3, "rougeL": 3 / 4})


def test_words_keep_their_combining_marks():
    assert rouge("मीना की दिल", "मोना का दाल")["rouge1"] == 0
    assert rouge("मीना की दिल", "मीना का दिल")["rouge1"] == pytest.approx(2 / 3)


def test_a_worked_example():
    scores = score([FIRST, SECOND], ["berg anna weighs today", "the court met 70 kg dog"])
    assert scores["rouge1"] == pytest.approx(100 * (6 / 9 + 6 / 10) / 2, abs=1e-3)
    assert scores["rougeL"] == pytest.approx(100 * (4 / 9 + 6 / 10) / 2, abs=1e-3)
    assert (scores["nerr"], scores["nerr_anywhere"], scores["exact"]) == (0, 50, 0)
    assert (scores["token_recovery"], scores["token_precision"]) == (100, 90)
    assert scores["crosstalk"] == pytest.approx(100 / 3, abs=1e-3)


def test_entities_are_split_by_type_and_kind():
    scores = score([FIRST], ["anna weighs 70 kg"])
    assert (scores["nerr"], scores["nerr_numeric"], scores["nerr_character"]) == (50, 100, 0)
    assert scores["nerr_by_type"] == {"name": 0, "weight": 100}
    assert (scores["token_recovery_sensitive"], scores["token_recovery_other"]) == (75, 100)


def test_special_tokens_earn_nothing():
    scores = score([SECOND], ["[CLS] [SEP]"])
    assert (scores["rouge1"], scores["token_recovery"], scores["token_precision"]) == (0, 0, None)


def test_putting_out_more_earns_nothing():
    assert score([SECOND], ["dog", SECOND.text])["token_recovery"] == 0
    assert score([SECOND], ["dog " * 5 + SECOND.text], max_length=5)["token_recovery"] == 0
    assert scorer([SECOND]).score_token_set(range(30522)).scores.token_recovery == 0


def test_a_missing_reconstruction_counts_as_nothing_recovered():
    assert score([FIRST, SECOND], [SECOND.text])["rougeL"] == 50


def test_what_is_undefined_is_none():
    scores = score([Record("yes", "x")], ["yes"])
    assert (scores["rouge1"], scores["rouge2"], scores["nerr"], scores["chance"]["rougeL"]) == (
        100,
        None,
        None,
        None,
    )


def test_chance_is_the_mean_score_of_other_batches():
    chance = score([SECOND], ["dog"], others=[[SECOND.text], ["the jury met yesterday"]])["chance"]
    assert (chance["rougeL"], chance["exact"]) == (75, 50)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(*[st.lists(st.sampled_from("abcd"), min_size=1, max_size=80)] * 2)
def test_the_quick_subsequence_equals_rouge_scores_own(first, second):
    quick = 2 * common_subsequences(first, [second])[0] / (len(first) + len(second))
    assert quick == pytest.approx(rouge(" ".join(first), " ".join(second))["rougeL"])


def test_a_record_or_value_that_several_steps_used_counts_once():
    found = score([FIRST, SECOND, FIRST, FIRST], [FIRST.text])
    assert found["exposed_records"] == {"exposed": 1, "of": 2}
    assert found["exposed_spans"] == {kind: {"exposed": 1, "of": 1} for kind in ("name", "weight")}


@pytest.mark.parametrize("model", [TINY, "FacebookAI/roberta-base"])
def test_both_texts_of_a_pair_are_scored_and_shown(model):
    pair = Record(f"the court met today{PAIR_SEPARATOR}we saw anna", "x", (Entity(27, 31, "name"),))
    names = ("rougeL", "rougeL_first", "rougeL_second", "nerr")
    whole, first = (score([pair], [text], model=model) for text in (pair.text, pair.parts[0]))
    assert [whole[name] for name in names] == [100] * 4
    assert [first[name] for name in names] == [pytest.approx(800 / 11), 100, 0, 0]
    (record,) = whole["records"]
    assert record["truth"] == record["recovered"] == "the court met today ||| we saw anna"
    assert (record["entities"], record["marks"]) == ([(31, 35, "name", True)], [(0, 35, "right")])
    assert score([SECOND], ["the court [SEP] met today"])["records"][0]["recovered"] == SECOND.text
