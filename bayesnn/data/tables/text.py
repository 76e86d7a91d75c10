"""Free text: telling it from names and codes, hashing its words, and testing their use."""

import re
from typing import Any

import numpy as np
import pandas as pd

from bayesnn.data.tables.cells import MISSING_TEXT, Cell, cell_text, filled_sample, name_key

# Chinese and Japanese have no spaces, so each of their characters is a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
WORD_PATTERN = rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+"
# Labels repeat. Free text has this many rare values, in this share of its filled cells.
_MIN_RARE_VALUES, _MIN_RARE_SHARE = 20, 0.2
# The mean number of words. Names and addresses have capitals, and may have four words or five.
_MIN_WORDS, _MIN_CAPITALISED_WORDS = 3, 6
_IDENTIFYING_NAME = re.compile(
    r"(?i:(^|[\W_])(\w*name|e-?mail|address|street|phone|id|url|path)[\W_\d]*$)|[a-z](Address|Id)$"
)
# Each of the permutation tests passes for about this share of useless columns.
_P_KEPT, _NUM_SHUFFLES, _MIN_ROWS_TESTED = 0.02, 200, 20


def is_free_text(cells: pd.Series, min_repeats: int, is_kept: bool) -> bool:
    """Whether the cells are sentences, or with `is_kept`, any words that are too varied for labels.

    A value is rare if fewer than `min_repeats` cells have it.
    """
    if cells.dtype != object:
        return False
    counts = cells.value_counts(sort=False)
    counts = counts[[cell_text(cell).casefold() not in MISSING_TEXT for cell in counts.index]]
    rare = counts[counts < min_repeats]
    if len(rare) < _MIN_RARE_VALUES or rare.sum() < _MIN_RARE_SHARE * counts.sum():
        return False
    sample = [_spelled_words(cell_text(cell)) for cell in filled_sample(rare.index.to_series())]
    words = [word for words in sample for word in words]
    if is_kept:
        return len(words) > len(sample)
    is_capitalised = 2 * sum(word[0].isupper() for word in words) > len(words)
    needed = _MIN_CAPITALISED_WORDS if is_capitalised else _MIN_WORDS
    is_named = _IDENTIFYING_NAME.search(str(cells.name)) is not None
    return len(words) >= needed * max(len(sample), 1) and not is_named


def text_key(cell: Cell) -> str:
    """The cell's text, whatever its case or spacing; "" for a gap."""
    key = name_key(cell_text(cell))
    return "" if key in MISSING_TEXT else key


def hashed_words(keys: pd.Series, width: int) -> Any:
    """A sparse row for each text: its words' signed counts in `width` buckets, at a length of 1."""
    from sklearn.feature_extraction.text import HashingVectorizer  # Slow to import.

    hasher = HashingVectorizer(
        n_features=width, token_pattern=WORD_PATTERN, lowercase=False, dtype=np.float32
    )
    return hasher.transform([*keys, ""])[:-1]  # It refuses an empty list.


def follows_words(targets: np.ndarray, words: Any) -> bool:
    """Whether any of the targets' columns goes with one bucket, or with many, beyond chance."""
    if len(targets) < _MIN_ROWS_TESTED:
        return True
    centred, generator = targets - targets.mean(0), np.random.default_rng(0)
    squares = np.asarray(words.power(2).sum(0)).ravel()
    variances = squares + squares.mean() + 1e-9  # The mean damps the buckets of a few rows.

    def statistics(y: np.ndarray) -> np.ndarray:
        strengths = ((words.T @ y) ** 2).sum(1) / variances
        return np.array([strengths.max(), strengths.sum()])

    by_chance = [statistics(generator.permutation(centred)) for _ in range(_NUM_SHUFFLES)]
    return bool((np.mean(by_chance >= statistics(centred), 0) < _P_KEPT).any())


def _spelled_words(text: str) -> list[str]:
    """Without codes, links and e-mail addresses. Two unspaced characters count as a word."""
    parts = re.sub(f"[{_UNSPACED}]{{1,2}}", r" \g<0> ", text).split()
    words = (re.search(r"[^\W\d_]+", part) for part in parts if not re.search(r"[\d@/\\_]", part))
    return [word[0] for word in words if word]
