"""Errors, warnings and log lines in the terms of an estimator's arguments, and not of flags."""

import contextlib
import logging
import re
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from bayesnn.errors import InputError, PosteriorWarning

_LISTS = "drop|keep|missing|categorical|numeric"
_ITEM = r"""'[^']*'|"[^"]*"|-?[\d.]*\d"""


def _with_list(flag: re.Match[str]) -> str:
    items = re.findall(_ITEM, flag[2])
    return f"{flag[1]}=[{', '.join(items)}]"


def _with_word(flag: re.Match[str]) -> str:
    return f"{flag[1].replace('-', '_')}={flag[2]!r}" + (f" or {flag[3]!r}" if flag[3] else "")


# Each pattern and what takes its place, in order. The first give advice that an estimator can take.
_REWRITES: dict[str, str | Callable[[re.Match[str]], str]] = {
    r", or pass --model mlp": "",
    r"check --target and --task": "check y, or use BayesianRegressor",
    r"hidden, channels, members, components or image_size": "hidden or components",
    r"call fit on the plain model, .*": "raise beta or epochs",
    r", as fit does for a plain model; .*": "",
    rf"--({_LISTS})((?: (?:{_ITEM}))+)": _with_list,
    r"--(date-order|time-zone|device) (day|cpu|\w+/\w+)(?: or (month|auto))?": _with_word,
    rf"--({_LISTS}|date-order|time-zone)\b": lambda flag: flag[1].replace("-", "_") + "=",
    r"^likelihood: ([\w-]+) (?=needs|is|has)": r"likelihood='\1' ",
    r"\bline (?=\d)": "row ",
}
_is_in_estimator = ContextVar("is_in_estimator", default=False)


def with_arguments(message: str) -> str:
    """`--drop 'a'` becomes `drop=['a']`, and so on."""
    for pattern, replacement in _REWRITES.items():
        message = re.sub(pattern, replacement, message)
    return message


@contextlib.contextmanager
def flags_as_arguments() -> Iterator[None]:
    """Reword the block's errors and log lines. Other threads keep their own."""
    # A logger's filters do not see its children's records, so each needs one.
    for name, logger in list(logging.root.manager.loggerDict.items()):
        if name.startswith("bayesnn.") and isinstance(logger, logging.Logger):
            logger.addFilter(_reword)
    token = _is_in_estimator.set(True)
    try:
        yield
    except InputError as error:
        error.args = (with_arguments(str(error)),)
        raise
    finally:
        _is_in_estimator.reset(token)


@contextlib.contextmanager
def warnings_with_arguments() -> Iterator[None]:
    """Give the block's warnings at its end, reworded. Only fits use it: it is not thread-safe."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", PosteriorWarning)  # Or "error" would raise it as it is.
            yield
    finally:
        for each in caught:
            message = with_arguments(str(each.message))
            warnings.warn_explicit(message, each.category, each.filename, each.lineno)


def _reword(record: logging.LogRecord) -> bool:
    if _is_in_estimator.get():
        record.msg, record.args = with_arguments(record.getMessage()), ()
    return True
