"""Which spellings are one category: Yes and YES are, and AA and Aa are not."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bayesnn.data.tables.cells import (
    MISSING_TEXT,
    Decimal,
    cell_text,
    looks_numeric,
    name_key,
    parse_number,
)

# Short answers whose case never matters. Letters count only if the column has no other letter.
_SHORT_WORDS = {"yes", "no", "ok", "on", "off", "up", "in", "am", "pm"}
_LETTER_SETS = {"y", "n"}, {"t", "f"}, {"m", "f"}, {"m", "w"}, {"m", "f", "x"}, {"y", "n", "u"}
_BLOOD_GROUPS = {"a", "b", "ab", "o"}
# Genotypes and credit ratings, such as Aa, AaBb, A/a or AAA.
_DOUBLED_LETTERS = re.compile(r"(?:([a-z])/?\1+\W?)+")
_TYPO_SHARE = 0.05


def spaced(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).split())


def category_key(cell: Any, decimal: Decimal) -> str:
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
    """Each cell's category, as pandas' categories, and those that must be spelled just so."""
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    keys = [category_key(cell, decimal) for cell in distinct]
    texts = [spaced(cell) if isinstance(cell, str) else "" for cell in distinct]
    counts = Counter[str]()
    for text, key, count in zip(texts, keys, np.bincount(codes).tolist(), strict=True):
        if key and text.casefold() == key:
            counts[text] += count
    verbatim = case_sensitive(counts)
    if "NA" in texts and "" in map(cell_text, distinct):  # Gaps are written otherwise.
        verbatim.add("NA")
    keys = [text if text in verbatim else key for text, key in zip(texts, keys, strict=True)]
    positions, names = pd.factorize(np.array(keys, dtype=object))
    categories = pd.Categorical.from_codes(positions[codes], pd.Index(names, dtype=object))
    return pd.Series(categories, cells.index, name=cells.name), verbatim


def case_sensitive(counts: Mapping[str, int]) -> set[str]:
    """The spellings that differ from another only in case, and mean something else by it."""
    groups = defaultdict(list)
    for text in counts:
        groups[text.casefold()].append(text)
    alike = {key: texts for key, texts in groups.items() if len(texts) > 1}
    short = {letters for key in groups if len(letters := _letters(key)) <= 2} if alike else set()
    short -= {"", *_SHORT_WORDS}
    if any(short <= letters for letters in _LETTER_SETS) or {"o"} <= short <= _BLOOD_GROUPS:
        alike = {key: texts for key, texts in alike.items() if _letters(key) not in short}
    return {
        text for key, texts in alike.items() if _case_matters(key, texts, counts) for text in texts
    }


def _case_matters(key: str, texts: list[str], counts: Mapping[str, int]) -> bool:
    if key in _SHORT_WORDS:
        return False
    if _DOUBLED_LETTERS.fullmatch(key):
        return True
    # Typing changes the case of a whole word, or of its first letter. One may be like iPhone.
    odd = sum(t not in (t.lower(), t.upper(), t.title(), t.capitalize()) for t in texts)
    if len(_letters(key)) > 2:
        return odd > 1
    if odd:  # Such as mW.
        return True
    *others, most = sorted(counts[text] for text in texts)
    is_typo = sum(others) <= _TYPO_SHARE * most
    # Two letters are a word if they are ever both small, as ny is and the units MB and Mb are not.
    return not is_typo and not (len(_letters(key)) == 2 and key in texts)


def _letters(text: str) -> str:
    return "".join(filter(str.isalpha, text))
