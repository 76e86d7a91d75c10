"""Which spellings are one category: Yes and YES are, but the genotypes AA and Aa are not."""

import logging
import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np
import pandas as pd

from bayesnn.data.options import Decimal
from bayesnn.data.tables.cells import MISSING_TEXT, Cell, cell_text, name_key, normalized
from bayesnn.data.tables.numbers import looks_numeric, parse_number

log = logging.getLogger(__name__)


# Case never matters in these words, nor in a column whose letters are all from one of these sets.
_SHORT_WORDS = {"yes", "no", "ok", "on", "off", "up", "in", "am", "pm"}
_LETTER_SETS = {"y", "n"}, {"t", "f"}, {"m", "f"}, {"m", "w"}, {"m", "f", "x"}, {"y", "n", "u"}
_BLOOD_GROUPS = {"a", "b", "ab", "o"}
# Genotypes and credit ratings, such as Aa, AaBb, A/a or AAA.
_DOUBLED_LETTERS = re.compile(r"(?:([a-z])/?\1+\W?)+")
_TYPO_SHARE = 0.05


def as_categories(cells: pd.Series) -> pd.Series:
    """The cells as a pandas categorical, with their spellings unchanged."""
    codes, distinct = pd.factorize(cells)
    categories = pd.Categorical.from_codes(codes, pd.Index(distinct.astype(object), dtype=object))
    return pd.Series(categories, cells.index, name=cells.name)


def category_key(cell: Cell, decimal: Decimal) -> str:
    """The cell's category, whatever its case, spacing or way of writing a number; "" for a gap.

    Digits with a leading zero are a code, and stay as they are. So do long integers.
    """
    if isinstance(cell, float):
        return "" if math.isnan(cell) else f"{cell:.0f}" if abs(cell) >= 1e15 else f"{cell:.15g}"
    text = cell_text(cell)
    if not looks_numeric(text) or re.fullmatch(r"0\d+", text):
        return "" if text.casefold() in MISSING_TEXT else name_key(text)
    number = parse_number(text, decimal)
    if math.isnan(number) or abs(number) >= 1e15:
        return re.sub(r"(?<=\d{16})\.0+$", "", text)
    return f"{number:.15g}"


def category_keys(cells: pd.Series, decimal: Decimal) -> tuple[pd.Series, set[str]]:
    """Each cell's category, and the set of categories that are case-sensitive."""
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    keys = [category_key(cell, decimal) for cell in distinct]
    texts = [normalized(cell) if isinstance(cell, str) else "" for cell in distinct]
    counts = Counter[str]()
    for text, key, count in zip(texts, keys, np.bincount(codes).tolist(), strict=True):
        if key and text.casefold() == key:
            counts[text] += count
    verbatim = _case_sensitive(counts)
    if "NA" in texts and "" in map(cell_text, distinct):  # Empty cells are the gaps, so NA is real.
        verbatim.add("NA")
    keys = [text if text in verbatim else key for text, key in zip(texts, keys, strict=True)]
    positions, names = pd.factorize(np.array(keys, dtype=object))
    categories = pd.Categorical.from_codes(positions[codes], pd.Index(names, dtype=object))
    return pd.Series(categories, cells.index, name=cells.name), verbatim


def usual_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """Map each name to the commonest spelling of the same category."""
    normalized_counts = Counter[str]()
    for name, count in counts.items():
        normalized_counts[normalized(name)] += count
    verbatim, commonest, usual = _case_sensitive(normalized_counts), dict[str, str](), {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        key = normalized(name) if normalized(name) in verbatim else name_key(name)
        usual[name] = commonest.setdefault(key, name)
    if merged := [f"{name!r} as {same!r}" for name, same in usual.items() if name != same]:
        log.warning("Reading the class %s.", ", ".join(merged[:10]))
    return usual


def _case_sensitive(counts: Mapping[str, int]) -> set[str]:
    """The spellings that differ from another only in case, yet mean something else."""
    groups = defaultdict(list)
    for text in counts:
        groups[text.casefold()].append(text)
    variants = {key: texts for key, texts in groups.items() if len(texts) > 1}
    short = {letters for key in groups if len(letters := _letters(key)) <= 2} if variants else set()
    short -= {"", *_SHORT_WORDS}
    if any(short <= letters for letters in _LETTER_SETS) or {"o"} <= short <= _BLOOD_GROUPS:
        variants = {key: texts for key, texts in variants.items() if _letters(key) not in short}
    return {
        text
        for key, texts in variants.items()
        if _case_matters(key, texts, counts)
        for text in texts
    }


def _case_matters(key: str, texts: list[str], counts: Mapping[str, int]) -> bool:
    if key in _SHORT_WORDS:
        return False
    if _DOUBLED_LETTERS.fullmatch(key):
        return True
    # A typist changes the case of a whole word or of its first letter. Count the other spellings,
    # and allow a long word one of them, such as iPhone.
    num_mixed_case = sum(t not in (t.lower(), t.upper(), t.title(), t.capitalize()) for t in texts)
    if len(_letters(key)) > 2:
        return num_mixed_case > 1
    if num_mixed_case:  # Such as mW.
        return True
    *others, commonest = sorted(counts[text] for text in texts)
    is_typo = sum(others) <= _TYPO_SHARE * commonest
    # Two letters that also occur in lower case are one word (NY, ny). Units do not (MB, Mb).
    return not is_typo and not (len(_letters(key)) == 2 and key in texts)


def _letters(text: str) -> str:
    return "".join(filter(str.isalpha, text))
