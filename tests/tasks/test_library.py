import json
import subprocess
import sys

import pytest

from fvbench.errors import FvbenchError
from fvbench.tasks import library
from fvbench.tasks.library import Library


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def pairs(answer, asked="x"):
    return [{"input": asked, "output": answer}]


@pytest.fixture(autouse=True)
def bundled(tmp_path, monkeypatch):
    monkeypatch.setattr(library, "BUNDLED", tmp_path / "bundled")
    folder = tmp_path / "bundled" / "tasks"
    for name in ["antonym", "extract_place", "pick_3"]:
        put(folder / f"{name}.json", pairs("bundled", "x" if name == "antonym" else name))
        texts = {"short": [f"{name} short"], "long": [f"{name} long"]}
        put(folder / f"{name}.instructions.json", texts)
    put(folder / "pick_5.json", {"instructions": "pick_3", "pairs": pairs("bundled", "y")})
    return folder


@pytest.fixture
def authors(tmp_path):
    folder = tmp_path / "authors"
    put(folder / "dataset_files/abstractive/antonym.json", pairs("theirs"))
    put(folder / "dataset_files/extractive/conll2003_location.json", pairs("theirs", "z"))
    put(folder / "dataset_files/generate/categories.json", {"animal": []})
    put(folder / "prompts/antonym_prompts.json", {"prompts": ["their short"]})
    put(folder / "prompts/antonym_long_prompts.json", {"prompts": ["their long"]})
    put(folder / "top_heads/model_top_heads.json", {"top_heads": []})
    put(folder / ".ipynb_checkpoints/antonym.json", pairs("old"))
    return folder


def test_names_are_tasks_only(authors):
    assert Library().names() == ["antonym", "extract_place", "pick_3", "pick_5"]
    assert Library([authors]).folder_names() == ["antonym", "conll2003_location"]
    assert Library([authors]).names() == sorted([*Library().names(), "conll2003_location"])


@pytest.mark.parametrize(
    ("folders", "answer", "whose"),
    [
        ([], "bundled", "antonym"),
        (["dataset_files"], "theirs", "antonym"),
        (["prompts"], "bundled", "their"),
        (["dataset_files", "prompts"], "theirs", "their"),
        (["."], "theirs", "their"),
        ([".", "prompts/../dataset_files"], "theirs", "their"),
    ],
)
def test_folders_win_over_bundled_pairs_and_instructions(authors, folders, answer, whose):
    task = Library([authors / folder for folder in folders]).load("antonym")
    assert task.pairs == (("x", answer),)
    assert task.instructions == {"short": (f"{whose} short",), "long": (f"{whose} long",)}


def test_the_authors_folders_as_published_give_the_papers_tasks_and_instructions(authors):
    debug = {"args": {}, "raw_prompts": [], "response_jsons": []}
    for name in ("antonym", "antonym_long", "bad/antonym", "ignore/squad_val"):
        put(authors / f"prompts/{name}_debug_info.json", debug)
    for name in ("bad/antonym", "ignore/antonym_long", "ignore/gone", "old/antonym", "sentiment"):
        put(authors / f"prompts/{name}_prompts.json", {"prompts": ["not used"]})
    for name in ("abstractive/sentiment", "abstractive/person-sport", "extractive/squad_val"):
        put(authors / f"dataset_files/{name}.json", pairs("theirs"))
    tasks = Library([authors / "dataset_files", authors / "prompts"])
    assert tasks.folder_names() == ["antonym", "conll2003_location"]
    assert tasks.load("antonym").instructions == {
        "short": ("their short",),
        "long": ("their long",),
    }
    assert "not used" not in tasks.pool
    assert tasks.load("sentiment").instructions == {"short": ("not used",)}


def test_a_users_own_task_is_run_whatever_its_name(tmp_path, authors):
    put(tmp_path / "mine/sentiment.json", pairs("mine"))
    assert "sentiment" in Library([tmp_path / "mine", authors]).folder_names()


def test_the_fields_are_named_after_the_file(tmp_path):
    file = put(tmp_path / "capitals.csv", "Country,Size,Capital\nPeru,7,Lima\n")
    task = Library().load(f"{file}#input=Capital,output=country")
    assert (task.name, task.pairs) == ("capitals", (("Lima", "Peru"),))
    with pytest.raises(
        FvbenchError, match="no columns named 'city' and 'country'; found 'country'"
    ):
        Library().load(f"{file}#input=city,output=country")


def test_a_file_takes_instructions_beside_it_then_given_ones_and_never_bundled(tmp_path, authors):
    file = str(put(tmp_path / "mine/antonym.csv", "input,output\na,b\n"))
    assert not Library().load(file).instructions
    assert Library([authors]).load(file).instructions["short"] == ("their short",)
    put(tmp_path / "mine/antonym.instructions.txt", "mine")
    assert Library([authors]).load(file).instructions["short"] == ("mine",)


def test_instructions_belong_beside_the_tasks_file(tmp_path, authors, bundled):
    file = put(tmp_path / "my.task.csv", "input,output\na,b\n")
    assert Library().instructions_path(str(file)) == tmp_path / "my.task.instructions.json"
    assert Library().instructions_path("pick_5") == bundled / "pick_5.instructions.json"
    theirs = authors / "dataset_files/abstractive/antonym.instructions.json"
    assert Library([authors]).instructions_path("antonym") == theirs


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("antonim", "unknown task 'antonim'; the nearest valid name is 'antonym'"),
        ("gone.csv", "no such task file: 'gone.csv'"),
        (".", "is a folder.*--fv-task-dir"),
    ],
)
def test_what_is_no_task_is_refused(name, message):
    with pytest.raises(FvbenchError, match=message):
        Library().load(name)


def test_a_local_folder_of_the_same_name_does_not_hide_a_task(tmp_path, monkeypatch):
    (tmp_path / "antonym").mkdir()
    monkeypatch.chdir(tmp_path)
    assert Library().load("antonym").pairs == (("x", "bundled"),)


def test_a_missing_or_useless_folder_is_refused(tmp_path):
    with pytest.raises(FvbenchError, match="no such task folder"):
        Library([tmp_path / "gone"])
    with pytest.raises(FvbenchError, match="holds no tasks"):
        Library([put(tmp_path / "notes/README.txt", "hello").parent])


def test_two_files_of_one_name_are_not_chosen_between(authors):
    put(authors / "antonym.csv", "input,output\na,b\n")
    with pytest.raises(FvbenchError, match=r"two files.*antonym\.csv.*antonym\.json"):
        Library([authors]).load("antonym")


def others(tasks, name):
    return sorted(tasks.other_instructions(tasks.load(name), 0))


def test_the_pool_leaves_out_siblings_and_the_tasks_own_texts(tmp_path, bundled):
    put(tmp_path / "mine/pick_5.instructions.txt", "pick five\nantonym long")
    put(tmp_path / "mine/zebra.instructions.txt", "antonym short\nzebra")
    assert others(Library([tmp_path / "mine"]), "pick_5") == [
        *("antonym short", "extract_place long", "extract_place short", "zebra")
    ]
    put(bundled / "twin.json", {"instructions": "antonym", "pairs": pairs("bundled")})
    assert not any("antonym" in text for text in others(Library(), "twin"))


def test_the_pool_leaves_out_the_same_task_under_the_papers_name(authors):
    assert others(Library([authors]), "conll2003_location") == [
        *("pick_3 long", "pick_3 short", "their long", "their short")
    ]


def test_folders_with_instructions_for_five_tasks_are_the_whole_pool(tmp_path):
    for name in "abcd":
        put(tmp_path / f"mine/{name}.instructions.txt", name)
    assert "pick_3 short" in others(Library([tmp_path / "mine"]), "antonym")
    put(tmp_path / "mine/e_prompts.json", {"prompts": ["e"]})
    assert others(Library([tmp_path / "mine"]), "antonym") == list("abcde")


def test_the_pool_is_read_once_and_needs_no_pairs(bundled):
    tasks = Library()
    task = tasks.load("antonym")
    put(bundled / "pick_3.json", "broken")
    first = list(tasks.other_instructions(task, 0))
    put(bundled / "pick_3.instructions.json", "broken")
    assert list(tasks.other_instructions(task, 0)) == first
    assert "pick_3 long" in first


def test_importing_the_readers_loads_nothing_heavy():
    script = (
        "import sys, fvbench.tasks.library, fvbench.tasks.corpus, fvbench.tasks.top_heads;"
        "print(*{'torch', 'transformers', 'pyarrow', 'huggingface_hub'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
