"""FHIR's DocumentReference resources, one a line or in a Bundle, once they are read as JSON."""

import base64
import re
from email.message import Message

from fedsim.base.errors import InputError
from fedsim.data.formats.rows import Row, Rows
from fedsim.data.notes import BadRecord, Notes, excerpt
from fedsim.data.text import decode
from fedsim.data.values import Value

_PATIENT = re.compile(r"(?:(?:.*/)?Patient[/?]|urn:\w+:)?([^/#]+|identifier=.*)(?:/_history/.*)?")


def read(resources: Rows) -> Rows:
    """Each keeps its own fields, so that `label` and the like can name them."""
    notes, rows = resources.notes, Rows("fhir", resources.notes)
    for place, item in zip(resources.places, resources.items, strict=True):
        for resource in _within(item):
            if resource.get("resourceType") != "DocumentReference":
                notes.warn("a resource that is no DocumentReference was left out", place)
            elif "entered-in-error" in (resource.get("status"), resource.get("docStatus")):
                notes.warn("a note that was entered in error was left out", place)
            else:
                try:
                    own = {
                        "text": _text(resource, notes, place),
                        "patient": _patient(resource.get("subject")),
                    }
                    rows.add(place, resource | own)
                except BadRecord as problem:
                    notes.reject(str(problem), place)
    if not rows.items:
        raise notes.error(
            "it is FHIR without a DocumentReference to read. Set `text` if another field holds a note."
        )
    has_types = any(row.get("type") for row in rows.items)
    rows.defaults = {"text": "text", "person": "patient", "label": "type" if has_types else False}
    return rows


def _within(item: Row) -> list[Row]:
    match item:
        case {"resourceType": "Bundle", "entry": list() as entries}:
            found = [each.get("resource") for each in entries if isinstance(each, dict)]
            return [each for each in found if isinstance(each, dict)]
    return [item]


def _patient(subject: Value) -> Value:
    """One id, whether the reference is relative, absolute or versioned. None for a group or the like."""
    match subject:
        case {"reference": str() as reference}:
            return found[1] if (found := _PATIENT.fullmatch(reference)) else None
        case {"identifier": {"value": value}}:
            return value
    return None


def _text(resource: Row, notes: Notes, place: int) -> str:
    """Attachments of other types are the same note in another form."""
    texts, problem = [], "it has no attachment with `data`, and fedsim never fetches a `url`."
    for content in resource["content"] if isinstance(resource.get("content"), list) else ():
        match content:
            case {"attachment": {"data": str() as data} as attachment}:
                header = Message()
                header["Content-Type"] = str(attachment.get("contentType"))
                if (kind := header.get_content_type()) != "text/plain":
                    problem = f"its attachment is {excerpt(kind)}, and only text/plain is read."
                    continue
                try:
                    raw = base64.b64decode("".join(data.split()), validate=True)
                    charset = header.get_content_charset()
                    texts.append(decode(raw, "its attachment", charset).noted(notes, place))
                except InputError as error:
                    raise BadRecord(str(error)) from None
                except ValueError:
                    raise BadRecord("its attachment's `data` is not valid base64.") from None
    if not texts:
        raise BadRecord(problem)
    return "\n\n".join(dict.fromkeys(texts))
