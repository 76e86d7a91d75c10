"""From a table or images to `Splits`: find the groups, hold them out, fit a schema and encode.

A group is rows that are not independent, such as copies or one customer's orders. A table whose
inputs identify the group is split twice: for rows of new groups, and for new rows of known ones.
"""

import dataclasses
import logging
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from bayesnn.data import holdout
from bayesnn.data.images.dataset import Images
from bayesnn.data.images.photos import thumbnail
from bayesnn.data.messages import DeferredLog, warn_of
from bayesnn.data.options import DEFAULT_RULES, DataOptions, SplitRules
from bayesnn.data.schema import Schema
from bayesnn.data.splits import Grouping, Layout, Splits, input_positions
from bayesnn.data.tables.columns import NumericColumn
from bayesnn.data.tables.dataset import Table
from bayesnn.data.tables.fitting import fit_scale
from bayesnn.data.tables.known_groups import fit_known_groups, identifying_rows
from bayesnn.data.tables.targets import Targets
from bayesnn.errors import InputError
from bayesnn.groups.finding import MANY_GROUPS, Groups, image_groups, table_groups
from bayesnn.groups.ids import equal_rows, first_rows, group_sizes, numbered
from bayesnn.groups.keys import is_label
from bayesnn.limits import require_size

log = logging.getLogger(__name__)

# Known groups get a separate fit if they hold this many rows, and this share of all rows.
_MIN_KNOWN_ROWS, _MIN_KNOWN_SHARE = 20, 0.05
_MIN_KNOWN_TEST_ROWS = 9  # A conformal level of 0.9 needs this many.
# A group's traits join its ID in the key only if together they identify this share of the groups.
_MIN_IDENTIFIED_SHARE = 0.95
_BY_GROUP = (
    "Holding out whole groups of %r, which is then no input. To split by time instead, write it "
    "as in 2024-03-31, or name it in --numeric."
)


def split_images(
    name: str, images: Images, options: DataOptions, rules: SplitRules = DEFAULT_RULES
) -> Splits:
    inputs, targets = images.inputs, images.targets
    groups = Groups.none(len(inputs))
    if rules.find_groups:
        groups = image_groups(inputs.numpy(), len(targets.classes))
    layout = _layout_by_group(groups, targets, options, rules)
    schema = Schema(
        kind="features" if images.backbone else "images",
        task=targets.task,
        input_shape=list(inputs.shape[1:]),
        classes=targets.classes,
        targets=_target_scales(targets, layout.holdout.train),
        pixel_scale=images.scale,
        backbone=images.backbone,
    )
    return assemble(name, schema, inputs, targets, layout, images.photo)


def split_table(name: str, table: Table, user_groups: np.ndarray | None = None) -> Splits:
    """`user_groups` has a group ID for each row. The option `split_by` takes its place."""
    options, rules, targets, times = table.options, table.rules, table.targets, None
    if table.by is not None:
        keys, is_time = table.split_keys()
        if keys.hasnans:
            raise InputError(
                f"line {keys.isna().idxmax()} has no usable {keys.name!r} to split by; fill it "
                "in, or delete the row"
            )
        log.info("Holding out the latest rows by %r." if is_time else _BY_GROUP, keys.name)
        holdout.require_values(keys, options)
        if is_time:
            times = keys
        else:
            table, user_groups = table.without(str(keys.name)), numbered(keys.to_numpy())
    values = table.comparable()
    groups = _find_groups(table, values, user_groups)
    if times is not None:
        # Groups may span the parts: a future row may be of an earlier customer too.
        by_time = holdout.by_time(targets.strata(), times, groups.ids, options)
        layout = Layout(Grouping(note=groups.describe(), is_by_time=True), by_time)
    else:
        table, groups = _without_redundant_ids(table, values, groups)
        layout = _layout_by_group(groups, targets, options, rules)
        if groups.key and rules.stratify and (splits := _split_twice(name, table, groups, layout)):
            return splits
        if groups.is_id and table.features.shape[1] > 1:
            log.info("Left out %r: an ID says nothing of a new group.", groups.key[0])
            table = table.without(groups.key[0])
    schema = _fit_on_distinct_rows(table, groups, layout.holdout.train, times is not None)
    return assemble(name, schema, encode_table(table, schema), targets, layout)


def fit_table_schema(
    table: Table, feature_rows: np.ndarray, target_rows: np.ndarray, ids: Sequence[str] = ()
) -> Schema:
    """Fit the columns and the targets' scales, each on the rows at its positions."""
    features = table.fit_columns(feature_rows, ids)
    return Schema(
        kind="table",
        task=table.targets.task,
        input_shape=[sum(column.width for column in features)],
        classes=table.targets.classes,
        features=features,
        targets=_target_scales(table.targets, target_rows),
        decimal=table.decimal,
        num_columns=table.num_columns,
        form=table.form,
    )


def encode_table(table: Table, schema: Schema) -> Tensor:
    require_size(len(table.features), schema.input_shape[0], is_table=True)
    notes = Counter[str]()
    x = schema.encode(table.features if table.cells is None else table.cells, table.decimal, notes)
    warn_of(notes)
    return x


def assemble(
    name: str,
    schema: Schema,
    x: Tensor,
    targets: Targets,
    layout: Layout,
    photo: Callable[[str], Image.Image] | None = None,
) -> Splits:
    """Standardise the targets, and deal them and the encoded inputs `x` out by the layout."""
    y = torch.tensor(targets.values.to_numpy())
    if schema.classes:
        y = y[:, 0].long()
    else:
        mean, std = schema.target_scale()
        y = ((y - mean) / std).float()

    def deal(layout: Layout) -> Splits:
        train, val, test = ((x[rows], y[rows]) for rows in layout.holdout[:3])
        names = list(map(str, targets.values.index[layout.holdout.test]))
        picture = None if photo is None else lambda index: thumbnail(photo(names[index]))
        return Splits(
            name, schema, train, val, test, names, picture, layout, weights=targets.weights
        )

    splits = deal(layout)
    if layout.known is None:
        return splits
    hidden = input_positions(schema, [layout.grouping.id_column or ""])
    for inputs, _ in splits.train, splits.val, splits.test:
        inputs[:, hidden] = 0  # A new group's ID sets none of the one-hot inputs.
    return dataclasses.replace(splits, known=deal(Layout(layout.grouping, layout.known)))


def _layout_by_group(
    groups: Groups, targets: Targets, options: DataOptions, rules: SplitRules
) -> Layout:
    if note := groups.describe():
        log.info("%s Each is held out whole.", note)
    by_group = holdout.by_group(targets.strata(), groups.ids, options, rules.stratify)
    return Layout(Grouping(note=note), by_group)


def _target_scales(targets: Targets, rows: np.ndarray) -> list[NumericColumn]:
    if targets.classes:
        return []
    return [fit_scale(str(name), values) for name, values in targets.values.iloc[rows].items()]


def _find_groups(table: Table, values: pd.DataFrame, user_groups: np.ndarray | None) -> Groups:
    if not table.rules.find_groups:
        alone = Groups.none(len(values))
        return alone if user_groups is None else alone._replace(ids=user_groups)
    targets = table.targets
    groups = table_groups(
        values, targets.values.to_numpy(), len(targets.classes), user_groups, table.texts
    )
    if groups.is_id and not _may_be_id(table, groups.key[0]):
        return groups._replace(is_id=False)
    return groups


def _may_be_id(table: Table, name: str) -> bool:
    """Dates, durations, free text and the columns that the user keeps are real inputs."""
    is_kept = name in (*table.options.keep, *table.options.numeric, *table.texts)
    return not is_kept and table.features[name].dtype.kind not in "Mm"


def _without_redundant_ids(
    table: Table, values: pd.DataFrame, groups: Groups
) -> tuple[Table, Groups]:
    """Drop the columns that only name the group, such as an e-mail address beside an ID."""
    if groups.ids.max() == groups.copies.max():
        return table, groups
    target = table.targets.values.to_numpy()[:, 0]
    names = [
        str(name)
        for name, cells in values.items()
        if _may_be_id(table, name) and _names_groups(cells, groups.ids, target)
    ]
    if groups.key:  # The search for the key has already judged the numeric columns.
        names = [name for name in names if table.features[name].dtype == "category"]
    if names and groups.key:
        kept = groups.key[0] if groups.is_id else names[0]
        names = [name for name in names if name != kept]
        others = (name for name in groups.key if name not in (kept, *names))
        groups = groups._replace(key=(kept, *others), is_id=True)
    for name in names[: table.features.shape[1] - 1]:
        log.info("Left out %r: it only names the group (--keep keeps it).", name)
        table = table.without(name)
    return table, groups


def _names_groups(cells: pd.Series, ids: np.ndarray, target: np.ndarray) -> bool:
    """Whether most groups have a value that no other has. Numbers must match groups exactly."""
    codes, num_groups = numbered(cells), ids.max() + 1
    if cells.dtype != "category":
        return bool((codes == ids).all()) and num_groups >= MANY_GROUPS and is_label(cells, target)
    pairs = first_rows(equal_rows(np.column_stack([codes, ids])))
    num_unshared = (group_sizes(codes[pairs]) == 1).sum()
    return bool(len(pairs) < 2 * num_groups and 2 * num_unshared > num_groups)


def _split_twice(name: str, table: Table, groups: Groups, layout: Layout) -> Splits | None:
    """Add the split for known groups. None if too few rows can be recognised as of one."""
    has_group_mate = group_sizes(groups.ids) > group_sizes(groups.copies)
    min_rows = max(_MIN_KNOWN_ROWS, _MIN_KNOWN_SHARE * len(has_group_mate))
    if has_group_mate.sum() < min_rows:
        return None
    known = holdout.within_groups(table.targets.strata(), groups.ids, groups.copies, table.options)
    with DeferredLog() as schema_log:  # This schema may yet be discarded.
        schema = _fit_on_distinct_rows(table, groups, known.train, keeps_id=True)
        x = encode_table(table, schema)
    key = _key_columns(schema, x, groups)
    if not (columns := input_positions(schema, key)):
        return None
    is_known = fit_known_groups(x[known.train], groups.ids[known.train], columns)(x).numpy()
    calibrates = has_group_mate & is_known
    if calibrates.sum() < min_rows:
        return None
    val, test = (rows[is_known[rows]] for rows in (known.val, known.test))
    if (len(known.val) and not len(val)) or (len(known.test) and len(test) < _MIN_KNOWN_TEST_ROWS):
        return None
    log.info("A new row may be of a known group or of a new one, so each kind gets its own fit.")
    schema_log.replay()
    id_column = groups.key[0] if groups.is_id else None
    grouping = Grouping(note=layout.grouping.note, key=key, id_column=id_column)
    known = known._replace(val=val, test=test, calibrates=calibrates)
    return assemble(name, schema, x, table.targets, Layout(grouping, layout.holdout, known))


def _key_columns(schema: Schema, x: Tensor, groups: Groups) -> list[str]:
    """The columns by which a known group will be recognised among the encoded inputs."""
    columns = input_positions(schema, groups.key)
    if groups.is_id and columns:
        identified = np.unique(groups.ids[identifying_rows(x, groups.ids, columns)])
        if len(identified) < _MIN_IDENTIFIED_SHARE * (groups.ids.max() + 1):
            return list(groups.key[:1])
    return list(groups.key)


def _fit_on_distinct_rows(table: Table, groups: Groups, rows: np.ndarray, keeps_id: bool) -> Schema:
    """Copies count once, or five copies of one row would get its category stored by name."""
    visible = rows[: round(table.rules.encoding_fraction * len(rows))]
    ids = groups.key[:1] if groups.is_id and keeps_id else ()
    return fit_table_schema(table, visible[first_rows(groups.copies[visible])], rows, ids)
