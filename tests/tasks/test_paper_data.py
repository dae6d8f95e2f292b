"""The authors' own files, unchanged."""

import json
import os
from pathlib import Path

import pytest

from fvbench.tasks.corpus import read_corpus
from fvbench.tasks.library import Library
from fvbench.tasks.top_heads import read_top_heads


@pytest.fixture
def paper_data():
    if not os.environ.get("FVBENCH_TEST_DATA"):
        pytest.skip("FVBENCH_TEST_DATA does not name a folder that holds paper-data/")
    return Path(os.environ["FVBENCH_TEST_DATA"]) / "paper-data"


def test_all_forty_tasks_load_with_their_instructions(paper_data):
    library = Library([paper_data])
    files = {file.stem: file for file in paper_data.glob("dataset_files/*/*.json")}
    assert library.folder_names() == sorted(files)
    assert len(files) == 40
    for name, file in files.items():
        task = library.load(name)
        assert [pair._asdict() for pair in task.pairs] == json.loads(file.read_bytes())
        for length, ending in {"short": "_prompts", "long": "_long_prompts"}.items():
            prompts = json.loads((paper_data / f"prompts/{name}{ending}.json").read_bytes())
            assert list(task.instructions[length]) == prompts["prompts"]
        if name.endswith(("_3", "_5")):
            assert task.chance == pytest.approx(1 / int(name[-1]))


def test_top_heads_load(paper_data):
    heads = read_top_heads(paper_data / "top_heads/Llama-3.2-1B_both_all_top_heads.json")
    assert (len(heads), heads[0]) == (100, (12, 15))


def test_wikitext_loses_its_markup(paper_data):
    lines = read_corpus(str(paper_data / "wikitext-2-valid.txt"))
    assert len(lines) > 1000
    for markup in ["<unk>", "@-@", "@,@", "@.@", "= =", "  "]:
        assert not any(markup in line for line in lines)


def test_the_authors_files_keep_their_leaks_and_their_repeated_inputs_are_one_item(paper_data):
    library = Library([paper_data])
    antonym, parks = library.load("antonym"), library.load("national_parks")
    assert antonym.leaked_share(antonym.split.test) == pytest.approx(0.26, abs=0.005)
    assert (
        sum(map(len, parks.split)) == len({pair.input for pair in parks.pairs}) < len(parks.pairs)
    )
