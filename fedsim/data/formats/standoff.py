"""Notes whose annotations stand apart from the text: brat's .ann files, and the XML of i2b2 and n2c2."""

import re
from collections.abc import Iterator
from xml.etree import ElementTree

from fedsim.data.formats.rows import Row, numbered_lines
from fedsim.data.limits import MAX_XML_TAGS
from fedsim.data.mentions import Mention
from fedsim.data.notes import BadRecord
from fedsim.data.source import DataSource
from fedsim.data.units import Convention
from fedsim.data.values import as_integer

_TEXT_BOUND = re.compile(r"T\S*\s+(\S+) +(\d{1,9} \d{1,9}(?:;\d{1,9} \d{1,9})*)(?:\s(.*))?")
# Relations, events, attributes, normalizations, equivalences and comments mark no text of their own.
_OTHER_ANNOTATION = re.compile(r"(?:[REAMN#]\d*|\*)\s.*|")


def brat_row(text: str, annotations: str, source: DataSource) -> Row:
    spans = []
    for number, line in numbered_lines(annotations):
        if found := _TEXT_BOUND.fullmatch(line.strip()):
            fragments, quote = [], found[3] or ""
            # The quote has one space between its fragments.
            for start, end in (map(int, each.split()) for each in found[2].split(";")):
                fragments.append(
                    Mention(found[1], start, end, quote[: end - start] if ";" in found[2] else quote)
                )
                quote = quote[end - start + 1 :]
            spans.append(fragments)
        elif not _OTHER_ANNOTATION.fullmatch(line.strip()):
            raise BadRecord(f"line {number} of its .ann file is not in brat's form, as `T1 PER 0 4 Anna` is.")
    return _row(text, spans, source)


def i2b2_rows(xml: str, source: DataSource) -> Iterator[Row]:
    """One for each element with a TEXT: the root, or in the 2006 sets each RECORD."""
    if "<!ENTITY" in xml:
        raise BadRecord("its XML declares entities, which fedsim never expands or fetches.")
    if xml.count("<") > MAX_XML_TAGS:
        raise BadRecord(f"its XML has more than the limit of {MAX_XML_TAGS:,} tags.")
    try:
        root = ElementTree.fromstring(xml.lstrip()) if "<TEXT" in xml else ElementTree.Element("")
    except ElementTree.ParseError as error:
        raise BadRecord(f"it is not well-formed XML ({error}).") from None
    if not (records := [(each, body) for each in (root, *root) for body in each.findall("TEXT")]):
        raise BadRecord(
            "it is XML or HTML without i2b2's <TEXT>. Export it as a table or JSON, or set `format: lines`."
        )
    if len(dict(records)) < len(records):
        raise BadRecord("a record of its XML has several <TEXT> elements.")
    for record, body in records:
        text, spans = body.text or "", []
        for inline in body:
            if (quote := "".join(inline.itertext())) and (kind := inline.get("TYPE")):
                spans.append([Mention(kind, len(text), len(text) + len(quote), quote)])
            text += quote + (inline.tail or "")
        tags = [tag for part in record if part is not body for tag in part.iter()]
        spans += [[mention] for tag in tags for mention in _mentions(tag)]
        # The criteria of n2c2 2018, and the smoking status of 2006.
        criteria = {tag.tag: tag.get("met") for tag in tags if "met" in tag.attrib}
        labels = [name for name, state in criteria.items() if state == "met"]
        labels += [tag.attrib["STATUS"] for tag in tags if "STATUS" in tag.attrib]
        yield criteria | _row(text, spans, source) | ({"label": labels} if labels or criteria else {})


def _mentions(tag: ElementTree.Element) -> Iterator[Mention]:
    """Offsets stand in `start` and `end`, or in MAE's `spans="0~4,9~12"`. A tag for the whole note has -1."""
    if not tag.attrib.keys() & {"start", "end", "spans"}:
        return
    ranges = tag.get("spans", f"{tag.get('start')}~{tag.get('end')}").split(",")
    for start, _, end in (each.partition("~") for each in ranges):
        if (first := as_integer(start)) is None or (last := as_integer(end)) is None:
            raise BadRecord(f"its tag <{tag.tag}> lacks a whole number for its start or end.")
        if first >= 0:
            kind = tag.get("TYPE") or tag.get("type") or tag.tag
            yield Mention(kind, first, last, tag.get("text") if len(ranges) == 1 else None)


def _row(text: str, spans: list[list[Mention]], source: DataSource) -> Row:
    """A span is a list of fragments. A folder may mix LF and CRLF, so each note's quotes say how to count."""
    quoted = [each for fragments in spans for each in fragments if each.quote and not source.span.line_break]
    conventions = Convention(), Convention(line_break=2)
    convention = min(conventions, key=lambda one: [one.fit(text, each) for each in quoted].count(None))
    entities = []
    for fragments in spans:
        found = [convention.to_characters(text, each) for each in fragments]
        whole = text[found[0].start : found[-1].end]
        # Neither format can quote a line break.
        if whole.split() == " ".join(each.quote or "" for each in found).split():
            found = [found[0]._replace(end=found[-1].end, quote=whole)]
        entities += found
    return {"text": text, "entities": [each._asdict() for each in dict.fromkeys(entities)]}
