from contextlib import ExitStack, closing

import pytest

from tests.support.journals import Place


@pytest.fixture
def place_at():
    with ExitStack() as stack:
        yield lambda location: stack.enter_context(closing(Place(location)))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.db"


def _place(request):
    if request.param == "postgres":
        return Place(request.getfixturevalue("postgres").url)
    return Place(request.getfixturevalue("path") if request.param == "sqlite" else None)


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def place(request):
    with closing(_place(request)) as opened:
        yield opened


@pytest.fixture(params=["sqlite", "postgres"])
def durable(request):
    with closing(_place(request)) as opened:
        yield opened
