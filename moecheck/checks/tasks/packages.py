"""Naming what a task needs and does not find. lm-eval's own messages name lm-eval's extras, or nothing."""

import re

from moecheck.errors import UsageError

# By the name that is imported. pyproject.toml has the extras.
EXTRAS = {
    **dict.fromkeys(("langdetect", "immutabledict", "jieba", "fuzzywuzzy", "rouge"), "release"),
    **dict.fromkeys(("antlr4", "antlr4-python3-runtime", "math_verify"), "math"),
    "wonderwords": "ruler",
}
_NLTK_DATA = re.compile(r"nltk\.download\('(\w+)'\)")


def refuse_if_missing(task: str, error: BaseException) -> None:
    """Raises UsageError if a package, or NLTK's data, is what `error` or one behind it lacks."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, ModuleNotFoundError) and cause.name:
            raise UsageError(_how_to_install(task, cause.name)) from error
        if isinstance(cause, LookupError) and (data := _NLTK_DATA.search(str(cause))):
            remedy = f"Run `python -m nltk.downloader {data[1]}`, or set NLTK_DATA to a folder that has it."
            raise UsageError(f"{task} needs NLTK's data {data[1]}, which is not here. {remedy}") from error
        cause = cause.__cause__ or cause.__context__


def _how_to_install(task: str, module: str) -> str:
    lack = f"{task} needs the package {module}, which is not installed."
    if extra := EXTRAS.get(module.partition(".")[0]):
        return f'{lack} In moecheck\'s checkout, run `pip install ".[{extra}]"`.'
    return f"{lack} Install it beside moecheck."
