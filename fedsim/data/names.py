"""What people call their columns and fields. Earlier names are preferred to later ones."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache


def _names(spaced: str) -> tuple[str, ...]:
    return tuple(spaced.split())


SURELY_TEXT = _names("text fulltext sourcetext originaltext rawtext 文本 正文")
TEXT = SURELY_TEXT + _names(
    "texts sentence content context body document review note notes query question message paragraph passage "
    "comment tweet utterance abstract description narrative resume resumestr transcription input texta "
    "内容 句子 评论 描述 问题 摘要 病历 简历 文本内容"
)
PAIRS = [
    pair.split("+")
    for pair in _names(
        "premise+hypothesis text+hypothesis text+textpair text1+text2 texta+textb sentence1+sentence2 "
        "sentencea+sentenceb question1+question2 1string+2string question+sentence question+passage "
        "question+context question+answer query+passage query+document claim+evidence 句子1+句子2"
    )
]
# For a model that learns to answer: the request, what may come with it, and the answer.
INSTRUCTION = _names("instruction prompt question query input")
INSTRUCTION_INPUT = _names("input context")
RESPONSE = _names("response output completion answer")
ONE_OF_A_PAIR = re.compile(
    r"(?:text|sentence|premise|hypothesis|question|answer|query|context|passage|reply|response)(?:[ab\d]|pair)?"
)
# What annotation tools keep beside a record.
NOT_TEXT = _names("meta metadata annotations completions predictions drafts comments options")
SURELY_LABEL = _names("label labels classlabel goldlabel 标签")
LABEL = SURELY_LABEL + _names(
    "class category target sentiment polarity intent topic y cats accept labelname labeltext 类别 分类 类型"
)
IDENTIFIER = _names("id idx index no number uid uuid guid docid rowid unnamed0 序号 编号")
_PERSON = re.compile(
    r"(?:patient|pat|pt|person|subject|subj|participant|member|customer|client|user|author|employee|student"
    r"|speaker|applicant|candidate|患者|病人|用户|客户)(?:id|identifier|uuid|no|nr|num|number|key|code|name|编号|姓名)"
    r"|patient|person|participant|mrn|medicalrecord(?:no|number)|nhs(?:no|number)|ssn|患者|病人|住院号|病历号|门诊号|身份证号"
)
SURELY_ENTITIES = _names(
    "entities ents entity entitylist entitymentions mentions mentiondata privacymask pii phi ner nertags 实体"
)
ENTITIES = SURELY_ENTITIES + _names("spans annotations annotation completions label labels")
TOKENS = _names("tokens words token word chars characters char form 字 词")
SENTENCE_NUMBER = _names("sentence sentenceid sentenceidx sentenceno sentid sent docid document")
# Annotation, but not of entities, or not by people.
NOT_ENTITIES = _names(
    "tokens sents sentences relations predictions drafts pos postags upos xpos chunk chunks chunktags"
)


def is_person(path: Sequence[str]) -> bool:
    """Whether a field is named like a person's id, as `MRN`, `Patient ID` and `patient.id` are."""
    return any(_PERSON.fullmatch(simple("".join(path[-steps:]))) for steps in (1, 2))


@lru_cache(maxsize=4096)
def simple(name: str) -> str:
    """A name without case, spaces or punctuation, so that `Full Text`, `full_text` and `fullText` agree."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())
