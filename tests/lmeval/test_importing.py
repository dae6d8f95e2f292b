import json

import pytest

from fvbench.cli import main
from fvbench.tasks.reading import read_task

pytestmark = pytest.mark.usefixtures("no_builtin_tasks")


@pytest.fixture
def run(tmp_path):
    """Imports a task of these documents; returns the exit status."""

    def run(docs, *options, name="quiz", **config):
        (tmp_path / "docs.json").write_text(json.dumps(docs))
        config = {
            "task": "quiz",
            "tag": "quizzes",
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": str(tmp_path / "docs.json")}},
            "test_split": "test",
            "output_type": "loglikelihood",
            "doc_to_text": "Question: {{q}}\nAnswer:",
            "doc_to_target": " {{a}}",
        } | config
        (tmp_path / "quiz.yaml").write_text(json.dumps(config))
        paths = ["--include-path", str(tmp_path), "--out", str(tmp_path / "new.json")]
        return main(["lm-eval-import", name, *paths, *options])

    return run


def docs(*answers, **more):
    return [{"q": f"q{n}", "a": answer, **more} for n, answer in enumerate(answers)]


def test_what_is_left_out_is_counted_in_the_output_and_the_origin(run, tmp_path, capsys):
    answers = docs("é", "one two three four", None, "", "None", "a\nb")
    assert run([*answers, {"q": "", "a": "x"}]) == 0
    task = read_task(tmp_path / "new.json")
    assert task.pairs == (("q0", "é"), ("q4", "None"))
    assert task.origin in capsys.readouterr().out
    assert task.origin.startswith("lm-eval 0.")
    counts = ["quiz: 2 of 7", "2 left out for a long", "2 left out for a missing", "1 left out"]
    assert all(count in task.origin for count in counts)


@pytest.mark.parametrize(
    ("answers", "config", "pairs"),
    [
        ([1, -1, 0, 2], {"doc_to_choice": "c"}, [("q0", "yes"), ("q2", "no")]),
        (["yes", "maybe"], {"doc_to_choice": "c"}, [("q0", "yes")]),
        ([["UK", "Britain"], []], {}, [("q0", "UK")]),
        ([0, 12], {}, [("q0", "0"), ("q1", "12")]),
    ],
)
def test_kinds_of_target(run, tmp_path, answers, config, pairs):
    assert run(docs(*answers, c=["no", "yes"]), doc_to_target="a", **config) == 0
    assert list(read_task(tmp_path / "new.json").pairs) == pairs


def test_a_yaml_file_a_field_and_longer_answers(run, tmp_path):
    options = "--input", "word", "--max-words", "4"
    assert run(docs("a b c d", word="hot"), *options, name=str(tmp_path / "quiz.yaml")) == 0
    assert read_task(tmp_path / "new.json").pairs == (("hot", "a b c d"),)


@pytest.mark.parametrize(
    ("options", "config", "message"),
    [
        (["--max-words", "1"], {}, "no short answers: 0 of 1"),
        (["--input", "qq"], {}, "unknown field 'qq'"),
        (["--out", "new.csv"], {}, "must end in .json"),
        (["--include-path", "nowhere"], {}, "no such folder"),
        ([], {"name": "quis"}, "nearest valid name is 'quiz'"),
        ([], {"name": "quizzes"}, "a group"),
        ([], {"output_type": "loglikelihood_rolling"}, "perplexity"),
        ([], {"doc_to_text": 0, "doc_to_choice": ["a", "b"]}, "one text"),
        ([], {"doc_to_text": "{{nothing}}"}, "cannot load quiz"),
    ],
)
def test_refusals(run, tmp_path, capsys, options, config, message):
    assert run(docs("two words"), *options, **config) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "new.json").exists()


def test_an_existing_file_is_kept(run, tmp_path, capsys):
    (tmp_path / "new.json").write_text("mine")
    assert run(docs("x")) == 1
    assert "exists" in capsys.readouterr().err
    assert (tmp_path / "new.json").read_text() == "mine"
