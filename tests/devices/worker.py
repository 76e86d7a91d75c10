"""A second pytest, which has the pretend GPU, and runs the tests that the first one names.

The device cannot be removed again, and changes what "auto" picks, so it needs a process of its own.
"""

import multiprocessing
import subprocess
import sys
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from tests.devices import pretend

FOLDER = Path(__file__).parent


class Worker:
    """The first pytest's end. The process starts with the first test, and again after a crash."""

    def __init__(self):
        self.process = None

    def run(self, item, next_item):
        """The reports of a test's setup, call and teardown."""
        if self.process is None:
            self._start(item.config.rootpath)
        try:
            self.connection.send((item.nodeid, next_item and next_item.nodeid))
            reports = self.connection.recv()
        except (EOFError, ConnectionError):
            message = f"the pretend GPU's process ended with status {self.process.wait()}"
            self.stop()
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", message, "call")]
        rebuild = item.config.hook.pytest_report_from_serializable
        return [rebuild(config=item.config, data=report) for report in reports]

    def stop(self):
        if self.process is not None:
            self.connection.close()
            self.process.wait()
            self.process = None

    def _start(self, root):
        self.connection, other_end = multiprocessing.Pipe()
        with other_end:
            handle = other_end.fileno()
            command = [sys.executable, "-m", "tests.devices.worker", str(handle)]
            self.process = subprocess.Popen(
                command, cwd=root, pass_fds=[handle], stdout=subprocess.DEVNULL
            )


class Server:
    """The second pytest's end, as a plugin."""

    def __init__(self, connection):
        self.connection, self.reports = connection, []

    def pytest_runtestloop(self, session):
        items, hook = {item.nodeid: item for item in session.items}, session.config.hook
        while True:
            try:
                name, next_name = self.connection.recv()
            except EOFError:
                return True
            hook.pytest_runtest_protocol(item=items[name], nextitem=items.get(next_name))
            as_data = hook.pytest_report_to_serializable
            self.connection.send([as_data(config=session.config, report=r) for r in self.reports])
            self.reports.clear()

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)


if __name__ == "__main__":
    pretend.install()
    server = Server(Connection(int(sys.argv[1])))
    options = "-p", "no:cacheprovider", "--tb=short"
    sys.exit(pytest.main([str(FOLDER), *options], plugins=[server]))
