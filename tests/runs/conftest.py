import pytest

from tests.helpers import TABLE_FLAGS, write_table


@pytest.fixture
def train(cli):
    """Trains on a small table, t.csv, into run/. Later flags win."""
    write_table("t.csv")
    return lambda *flags, **expected: cli("train", *TABLE_FLAGS, "--out=run", *flags, **expected)
