import json

import pytest

from fvbench.errors import FvbenchError
from fvbench.tasks.instructions import instruction_files, read_instructions, write_instructions


def test_each_line_is_a_candidate_for_both_lengths(tmp_path):
    path = tmp_path / "t.instructions.txt"
    path.write_bytes("\ufeffTraduis ça \r\n\r\nSay it\r\nSay it".encode())
    texts = ("Traduis ça", "Say it")
    assert read_instructions([path]) == {"short": texts, "long": texts}


def test_written_instructions_are_read_back_and_name_their_writer(tmp_path):
    path = tmp_path / "t.instructions.json"
    write_instructions(path, "some/model", ["é", "a"], ["b\nc"])
    assert read_instructions([path]) == {"short": ("é", "a"), "long": ("b\nc",)}
    assert json.loads(path.read_bytes())["written_by"] == "some/model"
    assert list(tmp_path.iterdir()) == [path]


def test_written_instructions_join_the_users_own_lines(tmp_path):
    (tmp_path / "t.instructions.TXT").write_text("mine")
    write_instructions(tmp_path / "t.instructions.json", "model", ["written"], [])
    found = read_instructions(instruction_files(tmp_path)["t"])
    assert found == {"short": ("mine", "written"), "long": ("mine",)}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.instructions.json", '["a"]', "under 'short' or 'long'"),
        ("t.instructions.json", '{"prompts": ["a"]}', "under 'short' or 'long'"),
        ("t.instructions.json", '{"short": "a"}', "'short' must be one list of texts"),
        ("t.instructions.json", '{"long": [null]}', "'long' must be one list of texts"),
        ("t_prompts.json", '{"short": ["a"]}', "under 'prompts'"),
    ],
)
def test_a_misshapen_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(FvbenchError, match=f"{name}: .*{message}"):
        read_instructions([tmp_path / name])
