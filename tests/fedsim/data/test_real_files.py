"""Excerpts of published data sets, with the counts that were made of them independently."""

from pathlib import Path

import pytest

from fedsim.data.corpus import read_corpus
from fedsim.data.export import write_records
from fedsim.data.source import DataSource

SAMPLES = Path(__file__).resolve().parents[4] / "shared" / "data"
pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample files are not here")

# Records, entities and distinct labels.
COUNTS = {
    "asq_phi/synthetic_clinical_queries.txt": (525, 1482, 0),
    "cail2021_ie/xxcq_small.json": (875, 4554, 0),
    "cmedqaner/dev.json": (175, 1035, 0),
    "cmedqaner/dev.txt": (175, 1024, 0),
    "cmedqaner/train.json": (500, 3816, 0),
    "cmedtc/train.txt": (1000, 0, 37),
    "cola/in_domain_dev.tsv": (527, 0, 2),
    "cola/in_domain_train.tsv": (1000, 0, 2),
    "doccano/sequence_labeling.jsonl": (3, 4, 0),
    "indian_legal_ner/NER_DEV_JUDGEMENT.json": (343, 703, 0),
    "multipriv_zh/data_person_1000_zh.json": (400, 0, 0),
    "ncbi_disease/devel.tsv": (923, 787, 0),
    "ncbi_disease/train.tsv": (1000, 1004, 0),
    "presidio_synth/synth_dataset_v2.json": (750, 1402, 0),
    "resume_ner_zh/dev.char.bmes": (463, 1497, 0),
    "resume_ner_zh/train.char.bmes": (1000, 3787, 0),
    "rotten_tomatoes/rt-polarity.neg": (500, 0, 0),
    "rotten_tomatoes/rt-polarity.pos": (500, 0, 0),
    "skillspan/dev.json": (1000, 691, 0),
    "skillspan/skillspan_tech_train.conll": (1000, 565, 0),
    "sst2/dev.tsv": (872, 0, 2),
    "sst2/train.tsv": (1000, 0, 2),
    "wiki_anonymization/wiki_test.json": (20, 531, 0),
}


def load(name, **options):
    return read_corpus(DataSource(path=str(SAMPLES / name), **options))


@pytest.mark.parametrize("name", COUNTS)
def test_loads_without_options_and_survives_conversion(name, tmp_path):
    records = load(name).records
    labels = {record.label for record in records} - {None}
    assert (len(records), sum(len(record.entities) for record in records), len(labels)) == COUNTS[name]
    write_records(records, tmp_path / "converted")
    assert load(tmp_path / "converted").records == records


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "gb18030"])
@pytest.mark.parametrize(
    "name", ["cmedtc/train.txt", "cmedqaner/dev.txt", "cmedqaner/dev.json", "sst2/dev.tsv"]
)
def test_saving_again_on_windows_changes_nothing(name, encoding, read):
    text = (SAMPLES / name).read_text(encoding="utf-8")
    assert read(text.replace("\n", "\r\n").encode(encoding)).records == load(name).records


def test_cola_is_labelled_by_acceptability_and_not_by_source():
    assert [record.label for record in load("cola/in_domain_dev.tsv").records].count("0") == 162


def test_profiles_are_marked_by_their_columns():
    columns = ["name", "idCardNumbers"]
    record = load("multipriv_zh/data_person_1000_zh.json", sensitive={"columns": columns}).records[0]
    lengths = {kind: end - start for start, end, kind in record.sensitive}
    assert lengths == {"name": 3, "idCardNumbers": 18}
