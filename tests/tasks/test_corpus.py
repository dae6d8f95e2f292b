import os
import subprocess
import sys

import huggingface_hub
import pyarrow
import pyarrow.parquet
import pytest

from fvbench.errors import FvbenchError
from fvbench.tasks import corpus
from fvbench.tasks.corpus import corpus_fingerprint, read_corpus

RAW = [
    " \n",
    " = = Heading = = \n",
    " A well @-@ known <unk> lobster weighs 1 @,@ 200 @.@ 5 g . \n",
    " <unk> <unk> \n",
    " So x = 1 = y \n",
]
CLEANED = ["A well-known lobster weighs 1,200.5 g .", "So x = 1 = y"]


def saved(folder, content, name="corpus.txt"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder / name)


def test_lines_are_cleaned(tmp_path):
    assert read_corpus(saved(tmp_path, "\ufeff" + "".join(RAW).replace("\n", "\r\n"))) == CLEANED


def test_a_line_is_cut_to_a_hundred_words(tmp_path):
    words = [str(number) for number in range(150)]
    assert read_corpus(saved(tmp_path, " <unk> ".join(words))) == [" ".join(words[:100])]


def test_a_large_corpus_gives_the_same_even_sample_every_time(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_LINES", 1000)
    source = saved(tmp_path, "\n".join(map(str, range(10_000))))
    sample = read_corpus(source)
    assert sample == read_corpus(source) == sorted(sample, key=int)
    assert len(set(sample)) == 1000
    assert 70 < sum(int(line) < 1000 for line in sample) < 130
    assert 70 < sum(int(line) >= 9000 for line in sample) < 130


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"fine\ncaf\xe9\n", "row 2: not UTF-8"), (" = Heading = \n\n", "no lines of prose")],
)
def test_an_unusable_file_is_named(tmp_path, content, message):
    with pytest.raises(FvbenchError, match=rf"corpus\.txt.*{message}"):
        read_corpus(saved(tmp_path, content))


@pytest.mark.parametrize("function", [read_corpus, corpus_fingerprint])
def test_an_unknown_source_gets_the_choices(function):
    with pytest.raises(FvbenchError, match="'wikitext' is not 'bundled', 'wikitext-103' or a file"):
        function("wikitext")


def test_the_fingerprint_follows_the_contents_and_downloads_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    one, same = saved(tmp_path, "a", "one.txt"), saved(tmp_path, "a", "same.txt")
    assert corpus_fingerprint(one) == corpus_fingerprint(same)
    sources = [one, saved(tmp_path, "b"), "bundled", "wikitext-103"]
    assert len(set(map(corpus_fingerprint, sources))) == 4


def test_wikitext_is_read_from_both_parquet_files(tmp_path, monkeypatch):
    def download(repository, name, repo_type, revision):
        assert (repository, repo_type) == ("Salesforce/wikitext", "dataset")
        path = tmp_path / name.replace("/", "-")
        lines = RAW[:3] if "train-00000" in name else RAW[3:]
        pyarrow.parquet.write_table(pyarrow.table({"text": lines}), path, row_group_size=2)
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert read_corpus("wikitext-103") == CLEANED


def test_a_damaged_download_is_named(tmp_path, monkeypatch):
    damaged = saved(tmp_path, "half", "train.parquet")
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *_, **__: damaged)
    with pytest.raises(FvbenchError, match=r"train\.parquet is damaged"):
        read_corpus("wikitext-103")


def test_without_the_hub_wikitext_is_an_error_that_names_the_option(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    script = "from fvbench.tasks.corpus import read_corpus; read_corpus('wikitext-103')"
    run = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | offline, capture_output=True, text=True
    )
    message = run.stderr.splitlines()[-1]
    assert "FvbenchError: the Hugging Face hub could not be reached" in message
    assert "--fv-corpus FILE" in message
