import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim.base.errors import InputError
from fedsim.data.tags import outermost, spans_from_tags, tags_from_spans

CONLL_2003 = """\
-DOCSTART- -X- -X- O

Anna NNP I-NP I-PER
Berg NNP I-NP I-PER
left VBD I-VP O
" " O O
Oslo NNP I-NP I-LOC
" " O O

# # O O
Paris NNP I-NP I-LOC
Rome NNP I-NP B-LOC
"""
FOUND = [("Anna Berg", "PER"), ("Oslo", "LOC"), ("Paris", "LOC"), ("Rome", "LOC")]


@st.composite
def flat_spans(draw):
    spans, position = [], 0
    for gap, length, kind in draw(
        st.lists(st.tuples(st.integers(0, 2), st.integers(1, 4), st.sampled_from(["PER", "B-x", "病"])))
    ):
        spans.append((position + gap, position + gap + length, kind))
        position += gap + length
    return spans, position + draw(st.integers(0, 2))


def in_scheme(spans, length, scheme):
    """The slow and obvious writer. A scheme lists the letters for first, inner, last and only tokens."""
    tags = ["O"] * length
    for start, end, kind in spans:
        follows_its_kind = start > 0 and tags[start - 1][2:] == kind
        first, inner, last, only = ("BIIB" if follows_its_kind else "IIII") if scheme == "IOB1" else scheme
        letters = [only] if end - start == 1 else [first, *[inner] * (end - start - 2), last]
        tags[start:end] = [f"{letter}-{kind}" for letter in letters]
    return tags


@settings(derandomize=True, deadline=None, database=None)
@given(flat_spans(), st.sampled_from(["IOB1", "BIIB", "BIES", "BILU", "BMES"]))
def test_spans_survive_every_scheme(drawn, scheme):
    spans, length = drawn
    assert spans_from_tags(in_scheme(spans, length, scheme)) == spans
    assert tags_from_spans(spans, length) == in_scheme(spans, length, "BIIB")


def test_outermost_spans():
    assert outermost([(1, 2, "a"), (0, 3, "b"), (2, 5, "c"), (3, 4, "d")]) == [(0, 3, "b"), (3, 4, "d")]


@pytest.mark.parametrize("separator", [" ", "\t", "   "])
def test_chunks_and_document_marks_are_not_entities(read, mentions, separator):
    content = CONLL_2003.replace(" ", separator)
    assert mentions(content) == FOUND
    assert [record.text for record in read(content).records] == ['Anna Berg left " Oslo "', "# Paris Rome"]


@pytest.mark.parametrize(
    "content",
    [
        "Anna B-PER\nBerg E-PER\nleft O\n\n\nOslo S-LOC",
        "Anna B-PER\nBerg L-PER\nleft O\n \nOslo U-LOC\n",
        "Anna\tB_PER\t\nBerg\tI_PER\t\nleft\tO\t\n\t\t\nOslo\tB_LOC\t\n",
        "Anna\tB-PER\nBerg I-PER\nleft\tO\n\nOslo\tB-LOC \n",
        "Anna PER\nBerg PER\nleft O\nfor O\nus O\n\nOslo LOC\n",
        "Anna PER-B\nBerg PER-I\nleft O\n\nOslo LOC-B\n",
        "B-PER\tAnna\nI-PER\tBerg\nO\tleft\n\nB-LOC\tOslo\n",
        "# id = 1\n1\tAnna\tB-PER\n2\tBerg\tI-PER\n3\tleft\tO\n\n# id = 2\n1\tOslo\tB-LOC\n",
        "# id 1\tdomain=en\nAnna _ _ B-PER\nBerg _ _ I-PER\nleft _ _ O\n\nOslo _ _ B-LOC\n",
        "token\ttag\nAnna\tB-PER\nBerg\tI-PER\nleft\tO\n\nOslo\tB-LOC\n",
        "Training set\n\nAnna B-PER\nBerg I-PER\nleft O\n\nOslo B-LOC\n",
        'Anna;B-PER\nBerg;I-PER\n";";O\n;\nOslo;B-LOC\n',
        'Sentence #,Word,POS,Tag\nS: 1,Anna,N,B-PER\n,Berg,N,I-PER\n,",",P,O\nS: 2,Oslo,N,B-LOC\n',
        "sentence_id,words,labels\n0,Anna,B-PER\n0,Berg,I-PER\n0,left,O\n1,Oslo,B-LOC\n",
    ],
)
def test_layouts(read, mentions, content):
    assert mentions(content) == FOUND[:2]
    assert len(read(content).records) == 2


@pytest.mark.parametrize("plain_tokens", [1, 20])
@pytest.mark.parametrize("middle", [" ", " -X- _ ", "\t"])
def test_types_may_hold_spaces(mentions, middle, plain_tokens):
    tagged = [("Mira", "B-Full Name"), ("Holt", "I-Full Name"), *[("has", "O")] * plain_tokens]
    tagged += [("HBV", "B-Hepatitis B or C"), ("Oslo", "B-LOC")]
    content = "".join(f"{token}{middle}{tag}\n" for token, tag in tagged)
    found = [("Mira Holt", "Full Name"), ("HBV", "Hepatitis B or C"), ("Oslo", "LOC")]
    assert mentions(content, skip_bad_records=True) == found


def test_a_column_after_the_tags_is_no_part_of_the_type(mentions):
    assert mentions("Anna B-PER NNP\nleft O VBD\nOslo B-LOC NNP\n") == [("Anna", "PER"), ("Oslo", "LOC")]


def test_chinese_is_joined_without_spaces(read):
    (characters,) = read("张 B-NAME\n伟 E-NAME\n4 O\n5 O\n  O\n\u3000 O\n岁 O\n").records
    assert characters.text == "张伟45 \u3000岁"
    assert characters.entities == ((0, 2, "NAME"),)
    (words,) = read("张伟 B-NAME\n加入 O\nAcme B-ORG\nLtd I-ORG\n。 O\n").records
    assert words.text == "张伟加入Acme Ltd。"
    assert words.entities[1] == (4, 12, "ORG")


def test_positions_in_words_are_not_text(mentions):
    assert mentions("张0\tB-PER.NAM\n伟1\tI-PER.NAM\n好0\tO\n") == [("张伟", "PER.NAM")]


def test_layers_add_up_unless_one_is_named(mentions):
    content = "use B-Skill O\nPython I-Skill B-Tool\nwell O O\n"
    assert mentions(content) == [("use Python", "Skill"), ("Python", "Tool")]
    assert mentions(content, entities=3) == [("Python", "Tool")]


@pytest.mark.parametrize("line", ["Oslo", "Oslo X-LOC", "Oslo 0", "New York B-LOC"])
def test_a_bad_line_is_named(read, line):
    with pytest.raises(InputError, match="data, line 6: "):
        read(f"Anna B-PER\nBerg I-PER\nleft O\n\nfor O\n{line}\ntoday O\n")


PHRASE = "货车倒车时碰到围墙,已报警."


@pytest.mark.parametrize("lines", [1, 4])
@pytest.mark.parametrize("opening", ["-DOCSTART- -X- O\n", "-DOCSTART- -X- O\n\n", ""])
@pytest.mark.parametrize("token", [PHRASE, "Mira", "2024"])
def test_label_studios_export_is_conll_however_long_its_tokens(mentions, token, opening, lines):
    assert mentions(opening + f"{token} -X- _ B-围墙\n\n" * lines) == [(token, "围墙")] * lines


@pytest.mark.parametrize("lines", [1, 4])
@pytest.mark.parametrize("separator", [" ", "\t", " _ "])
def test_phrases_beside_tags_are_refused_until_the_format_is_named(mentions, separator, lines):
    content = f"{PHRASE}{separator}B-围墙\n\n" * lines
    with pytest.raises(InputError, match=r"CoNLL.*`format`"):
        mentions(content)
    assert mentions(content, format="conll") == [(PHRASE, "围墙")] * lines
