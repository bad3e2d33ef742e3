import json

import pytest

from fedsim.data.corpus import read_corpus
from fedsim.data.source import DataSource


@pytest.fixture
def write(tmp_path):
    """Write text, bytes or a list of JSON records to a file whose name says nothing of its format."""

    def write_file(content, name="data"):
        if isinstance(content, list):
            content = "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in content)
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture
def read(write):
    return lambda content, **options: read_corpus(DataSource(path=str(write(content)), **options))


@pytest.fixture
def pairs(read):
    """Each record's text and label."""
    return lambda content, **options: [(each.text, each.label) for each in read(content, **options).records]


@pytest.fixture
def mentions(read):
    """The text and type of every entity."""

    def read_mentions(content, **options):
        records = read(content, **options).records
        return [(each.text[start:end], kind) for each in records for start, end, kind in each.entities]

    return read_mentions


@pytest.fixture(scope="session")
def tokenizers_by_language():
    from fedsim.models.hub import load_tokenizer

    return {
        "en": load_tokenizer("google/bert_uncased_L-2_H-128_A-2"),
        "zh": load_tokenizer("google-bert/bert-base-chinese"),
    }
