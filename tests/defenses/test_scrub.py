"""What scrub and replace_tokens make of a record."""

import random
import sys

import pytest
import torch
import transformers

from defenses.replace_tokens import ReplaceTokens, _words
from defenses.scrub import Scrub
from defenses.scrub.detectors import load_detector
from fedsim import Entity, InputError, Record
from fedsim.client.identifiers import identifiers
from fedsim.data.encoding import encode
from fedsim.data.records import PAIR_SEPARATOR
from fedsim.defense.rewriting import prepare_rewriting, rewrite_record, with_repeats
from tests.grid import run_job
from tests.helpers import LABELS, TINY, model_plan


def marked(text, label=None, **values):
    spans = (Entity(text.index(each), text.index(each) + len(each), kind) for kind, each in values.items())
    return Record(text, label, tuple(sorted(spans)))


def rewritten(defense, record, seed=0, language="en"):
    prepare_rewriting(defenses := [("it", defense)], model_plan(language=language), seed)
    return rewrite_record(defenses, seed, record)


def spans_of(record):
    return [(record.text[start:end], kind) for start, end, kind in record.entities]


NOTE = marked("Anna Berg has severe asthma.", name="Anna Berg", disease="asthma")


def test_replacing_moves_spans_as_tagging_each_character_does():
    rng = random.Random(0)
    for _ in range(300):
        cuts = sorted(rng.sample(range(13), 6))
        edits = [(*pair, "X" * rng.randrange(4)) for pair in zip(cuts[::2], cuts[1::2], strict=True)]
        start, end = sorted(rng.sample(range(13), 2))
        cells = [(char, start <= place < end) for place, char in enumerate("abcdefghijkl")]
        for first, last, new in reversed(edits):
            cells[first:last] = [(char, any(inside for _, inside in cells[first:last])) for char in new]
        new = Record("abcdefghijkl", entities=(Entity(start, end, "t"),)).replacing(edits)
        assert new.text == "".join(char for char, _ in cells)
        inside = [place for place, (_, is_inside) in enumerate(cells) if is_inside]
        assert new.entities == ((Entity(inside[0], inside[-1] + 1, "t"),) if inside else ())
    with pytest.raises(ValueError, match="overlap"):
        NOTE.replacing([(0, 4, "x"), (3, 5, "y")])


def test_masks_keep_the_tags_right():
    new, tokenizer = rewritten(Scrub(keep=["DISEASE"]), NOTE), model_plan().tokenizer()
    assert new.text == "[name] has severe asthma."
    (encoded,) = encode([new], tokenizer, task="ner", labels=LABELS["ner"], max_length=32)
    tags = [LABELS["ner"][label] for label in encoded.labels[1:-1]]
    assert tags == ["B-name", "I-name", "I-name", "O", "O", "B-disease", "O"]


@pytest.mark.parametrize("language", ["en", "zh"])
def test_a_made_up_value_follows_the_value_and_the_clients_secret_alone(language):
    def name_in(record, seed):
        new = rewritten(defense := Scrub(method="surrogate"), record, seed, language)
        assert defense.model_dump() == Scrub(method="surrogate").model_dump()
        return spans_of(new)[0][0]

    again, other = (
        marked("We saw ANNA  BERG.", name="ANNA  BERG"),
        marked("Tom Ash has gout.", name="Tom Ash"),
    )
    assert name_in(NOTE, 1) == name_in(again, 1) != name_in(other, 1)
    assert len({name_in(NOTE, seed) for seed in range(5)} - {"Anna Berg", "[name]"}) == 5


def test_both_texts_of_a_pair_and_all_windows_of_a_person_are_scrubbed():
    pair = marked(f"Anna called.{PAIR_SEPARATOR}Tom met anna.", name="Anna", other="Tom")
    first, second = with_repeats([pair, Record("Annabel saw Tom.")])
    new = rewritten(Scrub(), first)
    assert new.parts == ("[name] called.", "[other] met [name].")
    assert spans_of(new) == [("[name]", "name"), ("[other]", "other")]
    assert rewritten(Scrub(), second).text == "Annabel saw [other]."
    across = Record(f"ab{PAIR_SEPARATOR}cd e", sensitive=(Entity(0, 5, "id"),))
    assert rewritten(Scrub(), across).parts == ("[id]", "[id] e")


def test_marks_survive_an_earlier_defense_that_drops_them():
    class Prefixes(Scrub):
        def rewrite(self, record, generator):
            return Record(f"note: {record.text.lower()}")

    assert (
        rewrite_record([("a", Prefixes()), ("b", Scrub())], 0, NOTE).text
        == "note: [name] has severe [disease]."
    )


@pytest.mark.parametrize(
    ("edits", "length", "expected"),
    [
        ([], 32, [("Anna Berg", True, 2), ("asthma", True, 1)]),
        ([(0, 4, "[name]"), (21, 27, "gout")], 32, [("Berg", False, 1), ("", False, 0)]),
        # Made-up text that equals a value is not that value.
        ([(0, 9, "Mia Berg"), (21, 27, "Anna Berg")], 32, [("", False, 0), ("", False, 0)]),
        ([], 5, [("Anna Berg", True, 2), ("asthma", True, 0)]),
    ],
)
def test_what_is_left_of_each_value(edits, length, expected):
    found = identifiers(NOTE, NOTE.replacing(edits), model_plan().tokenizer(), length)
    assert [(each.left, each.is_whole, len(each.ids)) for each in found] == expected


def test_a_model_finds_values_beyond_the_length_that_it_takes(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY)
    sizes = {
        "hidden_size": 4,
        "num_attention_heads": 1,
        "num_hidden_layers": 0,
        "max_position_embeddings": 18,
    }
    model = transformers.BertForTokenClassification(
        transformers.BertConfig(**sizes, id2label={0: "O", 1: "B-PER"})
    )
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            tensor.fill_("LayerNorm.weight" in name)
        model.bert.embeddings.word_embeddings.weight[tokenizer.vocab["anna"], 0] = 1
        model.classifier.weight[1, 0], model.classifier.bias[0] = 1, 0.1
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    text = "{0} met Tom" + " and so on" * 20 + " with {0}."
    assert rewritten(Scrub(detector=str(tmp_path)), Record(text.format("Anna"))).text == text.format("[per]")
    with pytest.raises(RuntimeError, match="trained to tag tokens"):
        rewritten(Scrub(detector=TINY), NOTE)


def test_presidio_finds_patterns_and_fetches_nothing(monkeypatch):
    pytest.importorskip("presidio_analyzer")
    monkeypatch.setattr("tldextract.extract", None)
    monkeypatch.setattr("spacy.cli.download", None)
    record = marked("Anna writes from anna@clinic.org.", name="Anna")
    both = Scrub(detector=["presidio", "marked"], spacy_model="blank:en")
    assert rewritten(both, record).text == "[name] writes from [email address]."
    with pytest.raises(RuntimeError, match="spacy download en_absent"):
        rewritten(Scrub(detector="presidio", spacy_model="en_absent"), record)


def test_a_missing_package_is_one_line_before_training(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "spacy", None)
    load_detector.cache_clear()
    with pytest.raises(InputError, match=r"^[^\n]*pip install 'fedsim\[presidio\]'$"):
        run_job(tmp_path / "run", defenses=[{"name": "scrub", "detector": "presidio"}])
    assert not (tmp_path / "run/captures").exists()


def test_tokens_are_swapped_as_the_exponential_mechanism_says():
    defense, plan = ReplaceTokens(ratio=0.5), model_plan()
    drawn = rewritten(defense, Record("monday " * 1500)).text.split()
    tokenizer, words = plan.tokenizer(), _words(defense._plan)
    table = plan.build().get_input_embeddings().weight.detach().double()
    distances = (table[words.ids] - table[tokenizer.vocab["monday"]]).norm(dim=1)
    shares = (-distances / words.temperature(0.5)).softmax(0)
    for place in shares.topk(3).indices:
        expected, word = 1500 * float(shares[place]), words.texts[int(words.ids[place])]
        assert abs(drawn.count(word) - expected) < 4 * expected**0.5
    some = random.Random(0).sample([each for each in words.texts.values() if each.isalpha()], 600)
    new = rewritten(defense, Record(" ".join(some))).text.split()
    assert sum(map(str.__ne__, some, new)) / 600 == pytest.approx(0.5, abs=0.08)


def test_swapped_tokens_stay_apart_and_keep_their_tags():
    new = rewritten(ReplaceTokens(ratio=0.999), marked("(Anna Berg),asthma", name="Anna Berg"))
    tokenizer = model_plan().tokenizer()
    (encoded,) = encode([new], tokenizer, task="ner", labels=LABELS["ner"], max_length=32)
    assert "anna" not in new.text.lower()
    assert [LABELS["ner"][label] for label in encoded.labels[1:-1]] == [
        "O",
        "B-name",
        "I-name",
        "O",
        "O",
        "O",
    ]
    assert rewritten(ReplaceTokens(), Record("")).text == ""
