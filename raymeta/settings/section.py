"""The base of all settings: unknown keys and wrong types become one readable message."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from raymeta.errors import RaymetaError, suggestion


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


Count = Annotated[int, Field(ge=1), BeforeValidator(_not_a_switch)]
Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_not_a_switch)]
Rate = Annotated[float, Field(ge=0), BeforeValidator(_not_a_switch)]
Positive = Annotated[Rate, Field(gt=0)]
Share = Annotated[Rate, Field(lt=1)]


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        for key in values:
            if key not in cls.model_fields:
                raise ValueError(f"unknown key {key!r}. {suggestion(str(key), cls.model_fields)}")
        # A key left blank keeps its default.
        return {key: value for key, value in values.items() if value is not None}

    @classmethod
    def checked(cls, values: Any, origin: str) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise RaymetaError(f"{origin}: {_explain(error)}") from error


def _explain(error: ValidationError) -> str:
    reasons: dict[str, list[str]] = {}
    for problem in error.errors():
        # pydantic adds the name of a union's branch to the location.
        parts = [str(part) for part in problem["loc"] if "[" not in str(part) and part != "bool"]
        where, value = ".".join(parts), problem["input"]
        if not isinstance(value, Mapping):
            where = f"{where or 'the top level'} is {repr(value)[:60]}"
        reason = {
            "missing": "this key is required",
            "model_type": "it should hold keys and values, such as `key: value`",
        }.get(problem["type"], problem["msg"])
        reason = reason.removeprefix("Value error, ").replace("Input should", "it should")
        reasons.setdefault(where, []).append(reason)
    lines = [
        f"{where}: {', or '.join(found)}" if where else found[0] for where, found in reasons.items()
    ]
    return "\n".join(lines[:5])
