import pytest


@pytest.fixture(autouse=True)
def local_datasets(monkeypatch, tmp_path):
    """`datasets` reports each load to a server, even of a local file, and keeps a copy."""
    import datasets

    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "datasets"))
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


@pytest.fixture
def no_builtin_tasks(monkeypatch, tmp_path):
    """lm-eval takes half a minute to index the tasks beside this file of its own."""
    (tmp_path / "builtin").mkdir()
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(tmp_path / "builtin" / "manager.py"))
