"""Checking a request's fields. One that is unknown, or cannot be honoured, is refused by name."""

from typing import Any, Self

import pydantic

from legato.serving.errors import ApiError, refusal

_CODES = {"extra_forbidden": "unknown_parameter", "missing": "missing_required_parameter"}
_PROBLEMS = {"extra_forbidden": "this server has no such field", "missing": "it is required"}
# Where a field may be of several types, pydantic adds each one's name to an error's path.
_TYPE_NAMES = {"str", "int", "float", "bool"}


class Fields(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)

    @classmethod
    def read(cls, given: bytes | dict[str, Any]) -> Self:
        try:
            if isinstance(given, bytes):
                return cls.model_validate_json(given)
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            raise _refusal(error) from None


def only(*values: Any) -> pydantic.AfterValidator:
    """For a field of OpenAI's that we lack. These values, and null, ask for nothing."""

    def check(given: Any) -> Any:
        if given is None or given in values:
            return given
        others = f", other than as {' or '.join(map(repr, values))}" if values else ""
        raise ValueError(f"this server does not support it{others}")

    return pydantic.AfterValidator(check)


def _refusal(error: pydantic.ValidationError) -> ApiError:
    """The error that lies deepest, which is from the type that fitted best."""

    def path(problem: Any) -> list[Any]:
        parts = (x for x in problem["loc"] if x not in _TYPE_NAMES)
        is_unknown = problem["type"] == "extra_forbidden"
        return [x for x in parts if _is_field(x) or (is_unknown and x == problem["loc"][-1])]

    problems = error.errors(include_url=False, include_input=False)
    problem = max(problems, key=lambda x: (len(path(x)), not x["type"].endswith("_type")))
    param = "".join(f"[{x}]" if isinstance(x, int) else f".{x:.80}" for x in path(problem))[1:]
    kind, message = problem["type"], problem["msg"].removeprefix("Value error, ")
    if not param:
        return ApiError(f"the body must be a JSON object: {message}")
    return refusal(param, _PROBLEMS.get(kind, message), _CODES.get(kind, "invalid_value"))


def _is_field(part: int | str) -> bool:
    return isinstance(part, int) or (part.isidentifier() and part.islower())
