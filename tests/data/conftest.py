import pytest


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path):
    """No test here reaches a real address or touches the user's cache."""
    monkeypatch.setenv("WORKBENCH_OFFLINE", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
