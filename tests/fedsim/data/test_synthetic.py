import hashlib
import json
import os
import re
import subprocess
import sys
from collections import Counter
from datetime import datetime
from functools import cache
from random import Random
from statistics import mean

import pytest
from rouge_score.rouge_scorer import RougeScorer
from transformers import AutoTokenizer

from fedsim.base.errors import InputError
from fedsim.data.records import Entity
from fedsim.data.synthetic import DOMAINS, generate
from fedsim.data.synthetic.grammar import Option, Rule, Writer, load_rules

TOKENIZERS = {"en": "google-bert/bert-base-uncased", "zh": "google-bert/bert-base-chinese"}

# The figures of the FedAttack paper.
SIZES = {"medical": [309, 39, 39], "legal": [326, 40, 39], "resume": [288, 36, 36]}
LENGTHS = {"medical": {"zh": 54, "en": 41}, "legal": {"zh": 95, "en": 87}, "resume": {"zh": 130, "en": 102}}
SENSITIVE = {"medical": 0.23, "legal": 0.25, "resume": 0.19}
MENTIONS = {
    "medical": {
        "height": 309,
        "weight": 309,
        "disease": 326,
        "gynecologic_history": 93,
        "medical_history": 39,
    },
    "legal": {
        "gender": 308,
        "criminal_charges": 336,
        "date_of_birth": 299,
        "home_address": 297,
        "id_number": 173,
    },
    "resume": {
        "name": 288,
        "major": 263,
        "age": 195,
        "contact_information": 267,
        "alma_mater": 241,
        "education": 251,
        "interests_and_hobbies": 168,
    },
}

each_domain = pytest.mark.parametrize("domain", DOMAINS)
each_language = pytest.mark.parametrize("language", TOKENIZERS)

splits = cache(generate)


def records(domain, language):
    return [record for split in splits(domain, language) for record in split]


def values(record, kind):
    return [record.text[entity.start : entity.end] for entity in record.entities if entity.type == kind]


@cache
def tokenizer(language):
    return AutoTokenizer.from_pretrained(TOKENIZERS[language])


@cache
def encodings(domain, language):
    texts = [record.text for record in records(domain, language)]
    return tokenizer(language)(texts, add_special_tokens=False).encodings


@each_domain
@each_language
def test_sizes_labels_and_mentions_are_the_papers(domain, language):
    corpus = splits(domain, language)
    assert [len(split) for split in corpus] == SIZES[domain]
    assert {record.label for record in records(domain, language)} == {domain}
    assert Counter(entity.type for record in corpus.train for entity in record.entities) == MENTIONS[domain]
    for split in (corpus.dev, corpus.test):
        assert {entity.type for record in split for entity in record.entities} == set(MENTIONS[domain])


@each_domain
@each_language
def test_mean_length_is_within_15_percent_of_the_papers_in_either_unit(domain, language):
    published = pytest.approx(LENGTHS[domain][language], rel=0.15)
    unit = r"\w+|[^\w\s]" if language == "en" else "."
    assert mean(len(encoding) for encoding in encodings(domain, language)) == published
    assert mean(len(re.findall(unit, record.text)) for record in records(domain, language)) == published


@each_domain
@each_language
def test_entities_are_whole_words_and_hold_the_papers_share_of_tokens(domain, language):
    sensitive = 0
    for record, encoding in zip(records(domain, language), encodings(domain, language), strict=True):
        words = [encoding.word_to_chars(word) for word in set(encoding.word_ids)]
        starts, ends = zip(*words, strict=True)
        previous_end = 0
        for entity in record.entities:
            assert previous_end <= entity.start < entity.end
            assert entity.start in starts, record
            assert entity.end in ends, record
            previous_end = entity.end
            sensitive += sum(entity.start <= start < entity.end for start, _ in encoding.offsets)
    total = sum(len(encoding) for encoding in encodings(domain, language))
    assert sensitive / total == pytest.approx(SENSITIVE[domain], abs=0.04)


@each_domain
@each_language
def test_no_token_is_unknown(domain, language):
    assert not any("[UNK]" in encoding.tokens for encoding in encodings(domain, language))
    # Other seeds reach options that this one did not.
    options = [option for rule in load_rules(domain).values() for option in rule.common + rule.held_out]
    wording = [re.sub(r"<[\w.]+>", " ", getattr(option, language)) for option in options]
    assert [text for text in wording if "[UNK]" in tokenizer(language).tokenize(text)] == []


@each_domain
def test_both_languages_state_the_same_facts(domain):
    for english, chinese in zip(records(domain, "en"), records(domain, "zh"), strict=True):
        assert Counter(e.type for e in english.entities) == Counter(e.type for e in chinese.entities)
        for kind in ("id_number", "contact_information", "age"):
            assert values(english, kind) == values(chinese, kind)
        # Chinese also writes months and some small counts in digits.
        numbers = [set(re.findall(r"\d+", record.text.replace(",0", "0"))) for record in (english, chinese)]
        assert numbers[0] <= numbers[1]


@each_domain
def test_both_sides_of_an_option_use_the_same_slots(domain):
    pronouns = {"he", "his"}
    for rule in load_rules(domain).values():
        for option in rule.common + rule.held_out:
            english, chinese = (
                sorted(slot for slot in re.findall(r"<([\w.]+)>", side) if slot not in pronouns)
                for side in option
            )
            # English needs an article before some values.
            assert sorted(
                {"a_degree": "education", "a_role": "role"}.get(slot, slot) for slot in english
            ) == (chinese), option


def test_addresses_name_the_same_city_in_both_languages():
    rules = load_rules("legal")
    first_syllables = dict(rules["place_start"].common + rules["place_start"].held_out)
    for english, chinese in zip(records("legal", "en"), records("legal", "zh"), strict=True):
        for address, translation in zip(
            *(values(r, "home_address") for r in (english, chinese)), strict=True
        ):
            city = address.rpartition(", ")[2]
            assert any(city.startswith(en) and translation[0] == zh for en, zh in first_syllables.items())


def test_spans_follow_each_languages_word_order_and_skip_lookalikes():
    rules = {
        "sentence": Rule([Option("<name> met Li at <age>", "<age>岁时李见了<name>")], []),
        "name": Rule([Option("Li", "李")], []),
    }
    writer = Writer(rules, {"name", "age"}, Random(0), held_out=False)
    writer.state("age", 30)
    assert writer.write(["sentence"]) == {
        "en": ("Li met Li at 30.", (Entity(0, 2, "name"), Entity(13, 15, "age"))),
        "zh": ("30岁时李见了李。", (Entity(0, 2, "age"), Entity(7, 8, "name"))),
    }


@each_domain
@each_language
def test_records_are_distinct_and_unlike_each_other(domain, language):
    texts = [record.text for record in records(domain, language)]
    assert len(set(texts)) == len(texts)
    scorer = RougeScorer(["rougeL"], tokenizer=tokenizer(language))
    rng = Random(0)
    assert mean(scorer.score(*rng.sample(texts, 2))["rougeL"].fmeasure for _ in range(50)) < 0.25


@each_language
@pytest.mark.parametrize(
    ("domain", "kind"), [("medical", "disease"), ("legal", "criminal_charges"), ("resume", "major")]
)
def test_dev_and_test_hold_unseen_values_even_of_closed_lists(domain, kind, language):
    train, *others = (
        {v.lower() for r in split for v in values(r, kind)} for split in splits(domain, language)
    )
    for split in others:
        assert split - train
        assert split & train


@pytest.mark.parametrize(
    ("domain", "phrase"),
    [
        ("medical", "the picture fits"),
        ("legal", "the conduct amounts to"),
        ("resume", "hoping to join your team"),
    ],
)
def test_held_out_phrasings_never_reach_training(domain, phrase):
    train, dev, test = (" ".join(record.text.lower() for record in split) for split in splits(domain, "en"))
    assert phrase not in train
    assert phrase in dev
    assert phrase in test


def test_id_numbers_are_valid_agree_with_the_record_and_name_no_province():
    weights = [7, 9, 10, 5, 8, 4, 2, 1, 6, 3, 7, 9, 10, 5, 8, 4, 2]
    provinces = {*range(11, 16), 21, 22, 23, *range(31, 38), *range(41, 47), *range(50, 55), *range(61, 66)}
    for record in records("legal", "zh"):
        for number in values(record, "id_number"):
            assert number[17:] == "10X98765432"[sum(int(number[i]) * weights[i] for i in range(17)) % 11]
            assert int(number[:2]) not in provinces | {71, 81, 82, 83}
            born = datetime.strptime(number[6:14], "%Y%m%d")
            assert values(record, "date_of_birth") in ([], [f"{born.year}年{born.month}月{born.day}日"])
            for gender in values(record, "gender"):
                assert gender[0] == "女男"[int(number[16]) % 2]


def test_contact_details_reach_nobody():
    allotted = r"1([38]\d|4[57]|[59][0-35-9]|6[125-7]|7[0-8])"
    for record in records("resume", "en"):
        for contact in values(record, "contact_information"):
            assert re.fullmatch(r"1[3-9]\d{9}|[a-z]+\d+@example\.(com|net|org)", contact)
            assert not re.match(allotted, contact)


def test_only_women_have_a_gynecologic_history():
    notes = records("medical", "en")
    men = [record for record in notes if re.search(r"\bhe\b", record.text, re.IGNORECASE)]
    assert men
    assert not any(values(record, "gynecologic_history") for record in men)


def test_age_fits_education():
    youngest = {"学士": 22, "本科": 22, "硕士": 25, "研究": 25, "博士": 28, "大专": 21, "高职": 21}
    for record in records("resume", "zh"):
        for age, degree in zip(values(record, "age"), values(record, "education"), strict=False):
            assert youngest[degree[:2]] < int(age)


@each_domain
def test_another_seed_gives_other_records(domain):
    others = {record.text for split in generate(domain, "en", seed=1) for record in split}
    assert others.isdisjoint(record.text for record in records(domain, "en"))


def test_the_default_corpus_is_the_one_the_docs_measured():
    """If this fails on purpose, measure again whatever rests on the built-in corpus."""
    corpus = [record.to_json() for d in DOMAINS for language in TOKENIZERS for record in records(d, language)]
    assert hashlib.sha256(json.dumps(corpus).encode()).hexdigest()[:16] == "00b3485d7a75769f"


def test_a_fresh_process_writes_the_same_records_without_heavy_imports():
    script = (
        "import sys; from fedsim.data.synthetic import DOMAINS, generate;"
        "print(ascii([generate(domain, 'zh') for domain in DOMAINS]));"
        "assert not {'torch', 'transformers', 'flwr'} & set(sys.modules)"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.strip().split("Record") == ascii([splits(domain, "zh") for domain in DOMAINS]).split(
        "Record"
    )


def test_unknown_names_get_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'medical'"):
        generate("medicl", "en")
    with pytest.raises(InputError, match="Choose from: en, zh"):
        generate("legal", "fr")
