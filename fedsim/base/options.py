"""The base of everything that is filled in from YAML."""

from pydantic import BaseModel, ConfigDict


class Options(BaseModel):
    """Typed settings that refuse unknown keys, NaN and infinity."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
