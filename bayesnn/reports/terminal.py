"""What `bayesnn evaluate` prints. The verdict comes last, where the reader's eye is."""

import textwrap

from tabulate import tabulate

from bayesnn.reports import Runs, tables

_TABLES = {
    "Details": tables.details,
    "Abstention": tables.abstention,
    "Unfamiliar inputs": tables.unfamiliar,
    "Calibration": tables.calibration,
    "Scores": tables.against_baselines,
}


def summary(runs: Runs) -> str:
    label, first = next(iter(runs.items()))
    parts = [_text(table, title) for title, build in _TABLES.items() for table in build(runs)]
    parts += [tables.groups_note(first), tables.unused_note(first), tables.weights_note(first)]
    parts += [tables.zeros_note(first), tables.novelty_note(runs)]
    parts += tables.guarantees(runs)
    parts += [f"Warning ({name}): {note}" for name, run in runs.items() for note in run["warnings"]]
    findings = [
        textwrap.fill(
            "- {question} {answer} {reason}".format_map(finding),
            100,
            subsequent_indent="  ",
            break_on_hyphens=False,
        )
        for finding in first["verdict"]
    ]
    return "\n\n".join(filter(None, [*parts, "\n".join([f"Verdict ({label}):", *findings])]))


def _text(table: tables.Table, title: str) -> str:
    title += f": {table.target}" if table.target else ""
    rows = [[f"{cell.text} {cell.note}" for cell in row] for row in table.rows]
    return tabulate(rows, [title, *table.header[1:]], disable_numparse=True)
