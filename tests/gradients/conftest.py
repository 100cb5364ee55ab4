import pytest

from autofuse import autofuse


@pytest.fixture
def stencil(rigged, one_schedule):
    return autofuse(candidates=["stencil"])
