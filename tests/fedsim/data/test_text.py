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
        *((f"{word}\n", "cp1252") for word in ("é", "Éric came", "37°C", "Größe", "“Zoë”", "a\xa0\xa0b")),
        *((f"name: {name}\n", "gbk") for name in ("男", "张伟", "王堃")),
        ("张伟", "utf-16"),
        ("🎉🎉 ★★★ → ok\n", "utf-8"),
        ("# coding: cp1252\nZoë\n", "utf-8"),
    ],
)
def test_encodings_are_recognised(write, text, encoding, newline):
    assert read_text(write(text.replace("\n", newline).encode(encoding))) == text


@pytest.mark.parametrize(("name", "encoding"), [("Éric", "cp1252"), ("Müller", "latin-1"), ("张伟", "gbk")])
def test_one_name_in_a_long_file_is_read_and_shown(read, name, encoding):
    filler = "Nothing of note today.\n" * 700
    corpus = read(f"{filler}{name} came.\n{filler * 2}".encode(encoding))
    assert corpus.records[700].text == f"{name} came."
    assert name in corpus.notes.warnings[0]


def test_a_guess_is_announced_for_config_files_too(write, capsys):
    read_text(write("a: café".encode("utf-8-sig")))
    assert not capsys.readouterr().err
    read_text(write("a: café".encode("cp1252")))
    assert "read as cp1252" in capsys.readouterr().err


def test_an_uncertain_encoding_is_refused_until_named(write):
    text = "Пациент жалуется на головную боль уже три дня.\n"
    path = write(text.encode("cp1251"))
    with pytest.raises(InputError, match="`encoding`"):
        read_text(path)
    assert read_text(path, "cp1251") == text


@pytest.mark.parametrize("sound", [CHINESE, ENGLISH, "Zoë\nleft\n", "\ufeffAnna\nleft\n"])
def test_damaged_utf8_is_reported_with_its_line(write, sound):
    with pytest.raises(InputError, match="line 3: byte 0xe9"):
        read_text(write(sound.encode() + b"caf\xe9\n"))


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
