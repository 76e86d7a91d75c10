"""Finding a table's groups, and splitting it for new groups and for known ones."""

import dataclasses
import logging

import numpy as np
import pandas as pd
from torch import Tensor

from bayesnn.data import holdout
from bayesnn.data.schema import Schema
from bayesnn.data.splits import (
    Grouping,
    Layout,
    Splits,
    assembled,
    fit_targets,
    input_positions,
    labels_of,
    logged_grouping,
    without_notes,
)
from bayesnn.data.tables.dataset import Table
from bayesnn.data.tables.known_groups import KnownGroups, identifying_rows
from bayesnn.errors import InputError
from bayesnn.groups.effects import is_label
from bayesnn.groups.finding import MANY_GROUPS, Groups, table_groups
from bayesnn.groups.ids import equal_rows, first_rows, group_sizes, numbered

log = logging.getLogger(__name__)

# Known groups get networks of their own if they hold this many rows, and this share of all.
_FEWEST_KNOWN_ROWS, _LEAST_KNOWN_SHARE = 20, 0.05
_FEWEST_TESTED = 9  # What a conformal level of 0.9 needs.
# Traits tell a customer whose ID is not stored, if they set this share of the customers apart.
_LEAST_IDENTIFIED = 0.95
_BY_GROUP = (
    "Holding out whole groups of %r, which is then no input. To split by time instead, write it "
    "as in 2024-03-31, or name it in --numeric."
)


def split_table(name: str, table: Table, named: np.ndarray | None = None) -> Splits:
    """Split and encode a table. `named` are the user's groups, unless `split_by` gives them."""
    config, labels, times = table.config, labels_of(table.targets), None
    if table.by is not None:
        keys, is_time = table.split_keys()
        if keys.hasnans:
            raise InputError(
                f"line {keys.isna().idxmax()} has no usable {keys.name!r} to split by; fill it "
                "in, or delete the row"
            )
        log.info("Holding out the latest rows by %r." if is_time else _BY_GROUP, keys.name)
        holdout.require_values(keys, config)
        if is_time:
            times = keys
        else:
            table, named = _without(table, str(keys.name)), numbered(keys.to_numpy())
    groups = _groups(table, named)
    if times is not None:
        # A later row may be of an earlier customer, as those that will be predicted may.
        chosen = holdout.by_time(labels, times, groups.ids, config)
        layout = Layout(Grouping(note=groups.describe(), is_by_time=True), chosen)
    else:
        table, groups = _without_other_names(table, groups)
        layout = Layout(
            logged_grouping(groups),
            holdout.by_group(labels, groups.ids, config, table.rules.stratify),
        )
        may_have_known = groups.key and table.rules.stratify  # A certificate has none.
        if may_have_known and (splits := _with_known_groups(name, table, groups, layout)):
            return splits
        if groups.is_id and table.features.shape[1] > 1:
            log.info("Left out %r: an ID says nothing of a new group.", groups.key[0])
            table = _without(table, groups.key[0])
    schema = _fit_schema(table, groups, layout.holdout.train, is_id_kept=times is not None)
    return assembled(name, schema, table.encode(schema), table.targets, layout)


def _groups(table: Table, named: np.ndarray | None) -> Groups:
    if not table.rules.find_groups:
        alone = Groups.none(len(table.features))
        return alone if named is None else alone._replace(ids=named)
    targets = table.targets
    groups = table_groups(table.values(), targets.values.to_numpy(), len(targets.classes), named)
    if groups.is_id:
        cells = table.features[groups.key[0]]
        is_input = cells.name in (*table.config.numeric, *table.config.keep)
        return groups._replace(is_id=not is_input and cells.dtype.kind not in "Mm")
    return groups


def _without_other_names(table: Table, groups: Groups) -> tuple[Table, Groups]:
    """A column that only names the group, such as an e-mail address, adds nothing to its ID."""
    if groups.ids.max() == groups.copies.max():
        return table, groups
    target = table.targets.values.to_numpy()[:, 0]
    kept_by_user = *table.config.keep, *table.config.numeric
    names = [
        str(name)
        for name, cells in table.values().items()
        if name not in kept_by_user
        and table.features[name].dtype.kind not in "Mm"
        and _names_groups(cells, groups.ids, target)
    ]
    if groups.key:  # Its numbers are traits, or were judged when the groups were found.
        names = [name for name in names if table.features[name].dtype == "category"]
    if names and groups.key:
        kept = groups.key[0] if groups.is_id else names[0]
        names = [name for name in names if name != kept]
        others = (name for name in groups.key if name not in (kept, *names))
        groups = groups._replace(key=(kept, *others), is_id=True)
    for name in names[: table.features.shape[1] - 1]:
        log.info("Left out %r: it only names the group (--keep keeps it).", name)
        table = _without(table, name)
    return table, groups


def _names_groups(cells: pd.Series, ids: np.ndarray, target: np.ndarray) -> bool:
    """Whether most groups have a value that no other has. A number must be the groups' own ID."""
    codes, num_groups = numbered(cells), ids.max() + 1
    if cells.dtype != "category":
        return bool((codes == ids).all()) and num_groups >= MANY_GROUPS and is_label(cells, target)
    pairs = first_rows(equal_rows(np.column_stack([codes, ids])))
    num_unshared = (group_sizes(codes[pairs]) == 1).sum()
    return bool(len(pairs) < 2 * num_groups and 2 * num_unshared > num_groups)


def _with_known_groups(name: str, table: Table, groups: Groups, layout: Layout) -> Splits | None:
    """Add the splits for known groups, if enough rows are of one and their inputs show which."""
    has_mate = group_sizes(groups.ids) > group_sizes(groups.copies)
    fewest = max(_FEWEST_KNOWN_ROWS, _LEAST_KNOWN_SHARE * len(has_mate))
    if has_mate.sum() < fewest:
        return None
    known = holdout.within_groups(labels_of(table.targets), groups.ids, groups.copies, table.config)
    with without_notes():  # This schema may not be the one that is used.
        schema = _fit_schema(table, groups, known.train, is_id_kept=True)
        x = table.encode(schema)
    key = _key_among_inputs(schema, x, groups)
    if not (columns := input_positions(schema, key)):
        return None
    is_known = KnownGroups.of(x[known.train], groups.ids[known.train], columns)(x).numpy()
    if (has_mate & is_known).sum() < fewest:
        return None
    val, test = (rows[is_known[rows]] for rows in (known.val, known.test))
    if (len(known.val) and not len(val)) or (len(known.test) and len(test) < _FEWEST_TESTED):
        return None
    known = known._replace(val=val, test=test, calibrates=has_mate & is_known)
    layout.grouping.key, layout.grouping.id_column = key, groups.key[0] if groups.is_id else None
    log.info("A new row may be of a known group or of a new one, so each kind gets its own fit.")
    schema = _fit_schema(table, groups, known.train, is_id_kept=True)
    return assembled(
        name, schema, table.encode(schema), table.targets, layout._replace(known=known)
    )


def _key_among_inputs(schema: Schema, x: Tensor, groups: Groups) -> list[str]:
    columns = input_positions(schema, groups.key)
    if groups.is_id and columns:
        identified = np.unique(groups.ids[identifying_rows(x, groups.ids, columns)])
        if len(identified) < _LEAST_IDENTIFIED * (groups.ids.max() + 1):
            return list(groups.key[:1])
    return list(groups.key)


def _fit_schema(table: Table, groups: Groups, rows: np.ndarray, is_id_kept: bool) -> Schema:
    """Copies count once, or five of one row would get its category stored by name."""
    seen = rows[: round(table.rules.encoding_fraction * len(rows))]
    ids = list(groups.key[:1]) if groups.is_id and is_id_kept else []
    schema = table.fit_schema(seen[first_rows(groups.copies[seen])], ids)
    fit_targets(schema, table.targets, rows)
    return schema


def _without(table: Table, column: str) -> Table:
    return dataclasses.replace(table, features=table.features.drop(columns=column, errors="ignore"))
