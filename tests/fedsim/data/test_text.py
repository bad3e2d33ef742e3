import os

import pytest

from fedsim.base.errors import InputError
from fedsim.data import text as text_module
from fedsim.data.text import read_text

ENGLISH = "Zoë’s café bill… “£20”\nnaïve Müller\n"
CHINESE = "患者张伟，男，45岁。\n头痛三天\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, name) for text in (ENGLISH, CHINESE) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        *((text, name) for text in (ENGLISH, CHINESE) for name in ("utf-16-le", "utf-16-be", "gb18030")),
        (ENGLISH, "cp1252"),
        ("résumé\n", "cp1252"),
        ("the situação was créée by Müller\n", "cp1252"),
        ("it’s a clichéd film\n", "cp1252"),
        ("label\n医疗\n", "gb18030"),
    ],
)
def test_encodings_are_recognised(write, text, encoding, newline):
    assert read_text(write(text.replace("\n", newline).encode(encoding))) == text


def test_an_uncertain_encoding_is_refused_until_named(write):
    text = "Пациент жалуется на головную боль уже три дня.\n"
    path = write(text.encode("cp1251"))
    with pytest.raises(InputError, match="`encoding`"):
        read_text(path)
    assert read_text(path, "cp1251") == text


def test_damaged_utf8_is_reported_with_its_line(write):
    with pytest.raises(InputError, match="line 3: byte 0xe9"):
        read_text(write(CHINESE.encode() + b"caf\xe9\n"))


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_unknown_encoding(write, encoding):
    with pytest.raises(InputError, match="no text encoding"):
        read_text(write("a"), encoding)


def test_missing_file_suggests_its_neighbour(write):
    with pytest.raises(InputError, match=r"Did you mean 'cases\.csv'"):
        read_text(write("a", "cases.csv").with_name("case.csv"))


def test_only_regular_files_are_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(InputError, match="not a regular file"):
            read_text(path)


def test_size_limit(write, monkeypatch):
    monkeypatch.setattr(text_module, "MAX_FILE_BYTES", 10)
    with pytest.raises(InputError, match="over the limit"):
        read_text(write("a" * 11))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b" \n\n", "empty"),
        (bytes(range(256)) * 20, "does not look like text"),
        (bytes(5000), "does not look like text"),
        (b"%PDF-1.7 ...", "PDF"),
        (b"\xd0\xcf\x11\xe0 ...", "old or password-protected"),
        (b"PK\x03\x04 cut short", "damaged"),
        (b"<?xml version='1.0'?><a/>", "XML"),
    ],
)
def test_what_is_not_data_is_named(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)
