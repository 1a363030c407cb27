import pytest


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    """Each test writes its files into its working folder, and has a cache of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SINGAX_CACHE", str(tmp_path / ".cache"))
