import sys

import datasets
import pytest

from fedsim.base.errors import InputError
from fedsim.data.corpus import read_corpus
from fedsim.data.source import DataSource


def reviews(labels):
    features = {"sentence": datasets.Value("string"), "label": datasets.ClassLabel(names=["bad", "good"])}
    columns = {"sentence": ["a fine film", "a dull film"], "label": labels}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def labels_of(path, **options):
    return [record.label for record in read_corpus(DataSource(path=str(path), **options)).records]


def test_splits_are_joined_except_those_without_labels(tmp_path):
    splits = {"train": reviews([1, 0]), "validation": reviews([0, 0]), "test": reviews([-1, -1])}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert labels_of(tmp_path) == ["good", "bad", "bad", "bad"]
    assert labels_of(tmp_path, part="validation") == ["bad", "bad"]
    with pytest.raises(InputError, match="Did you mean 'train'"):
        labels_of(tmp_path, part="trian")


def test_numbered_tags_take_their_names_from_the_features(tmp_path):
    data = datasets.Dataset.from_dict({"tokens": [["Anna", "left"]], "ner_tags": [[1, 0]]})
    tags = datasets.Sequence(datasets.ClassLabel(names=["O", "B-PER"]))
    data.cast_column("ner_tags", tags).save_to_disk(tmp_path)
    assert read_corpus(DataSource(path=str(tmp_path))).records[0].entities == ((0, 4, "PER"),)


def test_a_hub_name_and_subset_reach_the_library(monkeypatch):
    hub = {("owner/reviews", "films"): {"train": reviews([1, 0])}}
    monkeypatch.setattr(datasets, "load_dataset", lambda *name: hub[name])
    assert labels_of("hf:owner/reviews:films") == ["good", "bad"]
    with pytest.raises(InputError, match="could not load"):
        labels_of("hf:owner/other")


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"fedsim\[datasets\]"):
        labels_of("hf:owner/reviews")
