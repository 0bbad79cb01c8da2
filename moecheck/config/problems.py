"""What pydantic finds wrong with a recipe, in a user's words. Values are not repeated, as they may be secret."""

from collections.abc import Callable, Sequence
from typing import Any

from pydantic import ValidationError

from moecheck.config.schema import keys_at
from moecheck.errors import UsageError, unknown_name

MAX_SHOWN = 5
SECTION = "should hold keys and their values, indented below it or as in {key: value}"
WORDING = {
    "model_type": SECTION,
    "dict_type": SECTION,
    "list_type": "should be a list, as in [a, b]",
    "string_type": 'should be text; put it in "quotes"',
    "missing": "is missing",
}

Locate = Callable[[Sequence[str | int]], str]


def refusal(error: ValidationError, locate: Locate, within: tuple[str | int, ...] = ()) -> UsageError:
    """`within` is the place in a recipe of what was validated; `locate` says where in its file a problem is."""
    problems = error.errors()
    lines = [f"{locate(problem['loc'])}: {_explain(problem, within)}" for problem in problems[:MAX_SHOWN]]
    if len(problems) > MAX_SHOWN:
        lines.append(f"There are {len(problems) - MAX_SHOWN} more problems.")
    return UsageError("\n".join(lines))


def _explain(problem: Any, within: tuple[str | int, ...]) -> str:
    place = problem["loc"]
    if problem["type"] == "extra_forbidden":
        place, message = place[:-1], str(unknown_name("key", str(place[-1]), keys_at(within + place[:-1])))
    else:
        message = WORDING.get(problem["type"], problem["msg"].removeprefix("Value error, ")).rstrip(".") + "."
    return f"{'.'.join(map(str, place))}: {message}" if place else message
