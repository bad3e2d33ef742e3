"""An AttackResult as a row of results.json, which holds the fields of all its parts side by side."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, SerializerFunctionWrapHandler, WrapSerializer

from fedsim.store.attack_result import AttackResult, Method, Outcome, Size, Update
from fedsim.store.evidence import (
    Evidence,
    ExtractionEvidence,
    MembershipEvidence,
    Scores,
    TextEvidence,
    WordEvidence,
)

Fields = dict[str, Any]


def _keys(model: type[BaseModel]) -> list[str]:
    return [field.alias or name for name, field in model.model_fields.items()]


def _take(row: Fields, model: type[BaseModel]) -> Fields:
    return {key: row.pop(key) for key in _keys(model) if key in row}


def _flatten(result: AttackResult, dump: SerializerFunctionWrapHandler) -> Fields:
    """Every row has every key but `extraction`. Those that do not apply are null or empty."""
    row = dump(result)
    evidence, membership = row.pop("evidence") or {}, None
    if result.membership:
        membership, evidence = evidence, _take(evidence, Evidence)
        membership["p_value"] = 1.0 if evidence["p_value"] is None else evidence["p_value"]
    if result.extraction:
        row["extraction"], evidence = evidence, _take(evidence, Evidence)
    evidence = {**TextEvidence().model_dump(mode="json"), "exposed_records": None, **evidence}
    return {
        **row.pop("method"),
        **row.pop("update"),
        **row.pop("outcome"),
        **(row.pop("size") or dict.fromkeys(_keys(Size))),
        **evidence.pop("scores"),
        **evidence,
        "scored": result.evidence is not None,
        "membership": membership,
        **row,
    }


def _nest(flat: AttackResult | Fields) -> AttackResult | Fields:
    if not isinstance(flat, dict):
        return flat
    row = dict(flat)
    parts = {
        name: _take(row, model)
        for name, model in (("method", Method), ("update", Update), ("outcome", Outcome))
    }
    size, scores = _take(row, Size), _take(row, Scores)
    shared = {key: value for key, value in _take(row, TextEvidence).items() if value is not None}
    membership, is_scored = row.pop("membership", None), row.pop("scored", False)
    evidence: Evidence | None = None
    if membership:
        evidence = MembershipEvidence.model_validate(
            {**membership, "p_value": None, **_take(shared, Evidence)}
        )
    elif extraction := row.pop("extraction", None):
        evidence = ExtractionEvidence.model_validate({**extraction, **_take(shared, Evidence)})
    elif is_scored:
        kind = TextEvidence if row.get("kind") == "text" else WordEvidence
        evidence = kind.model_validate({**_take(shared, kind), "scores": scores})
    return {**row, **parts, "size": None if size.get("tokens") is None else size, "evidence": evidence}


Row = Annotated[AttackResult, BeforeValidator(_nest), WrapSerializer(_flatten)]
