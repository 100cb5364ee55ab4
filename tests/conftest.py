import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# An internal error must fail the test, not fall back to eager.
os.environ["_AUTOFUSE_STRICT"] = "1"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], scope="session")
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def cache_folder(tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    monkeypatch.setenv("AUTOFUSE_CACHE", str(folder))
    monkeypatch.delenv("AUTOFUSE_MODE", raising=False)
    monkeypatch.delenv("AUTOFUSE_QUIET", raising=False)
    return folder
