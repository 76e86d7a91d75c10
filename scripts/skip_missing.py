"""A pytest plugin for `gpu_check.py`: what needs a package that is not installed is skipped."""

import re

import pytest

_MISSING = re.compile(r"ModuleNotFoundError: (No module named '(?!bayesnn|tests)[\w.]+')")
_reasons = set()


def _skip_if_missing(report):
    if report.failed and (match := _MISSING.search(str(report.longrepr))):
        report.outcome, report.longrepr = "skipped", (report.nodeid, 0, match[1])
        _reasons.add(match[1])


@pytest.hookimpl(hookwrapper=True)
def pytest_make_collect_report():
    _skip_if_missing((yield).get_result())


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    _skip_if_missing((yield).get_result())


def pytest_terminal_summary(terminalreporter):
    for reason in sorted(_reasons):
        terminalreporter.write_line(f"Skipping some tests: {reason}")
