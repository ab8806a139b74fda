"""The base of every table in the config."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """The docstring under each key is its entry in `docs/config.md`."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        str_strip_whitespace=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
    )
