"""What to measure for a run, its plots, and the HTML page.

`evaluate` is the command. It fills metrics.json from `assessment`. The verdict, the tables, the
plots and the page read nothing but that file's content. `measures` names and formats each figure.
"""

from typing import Any

Metrics = dict[str, Any]  # The content of one run's metrics.json, or a section of it.
Runs = dict[str, Metrics]  # The metrics of the runs that are compared, by label.
