import pytest

from fvbench.errors import FvbenchError
from fvbench.tasks.top_heads import read_top_heads


def test_heads_keep_their_order(tmp_path):
    path = tmp_path / "heads.json"
    path.write_text('{"top_heads": [[9, 8], [0, 28]], "top_head_effects": [0.2, 0.1]}')
    assert read_top_heads(path) == [(9, 8), (0, 28)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[[1, 2]]", "expected .*top_heads"),
        ('{"top_heads": []}', "expected .*top_heads"),
        ('{"top_heads": [[1, 2], [3]]}', "entry 2.*two whole numbers"),
        ('{"top_heads": [[1, -2]]}', "entry 1.*two whole numbers"),
        ('{"top_heads": [[1.5, 2]]}', "entry 1.*two whole numbers"),
        ('{"top_heads": [[true, 2]]}', "entry 1.*two whole numbers"),
        ('{"top_heads": [[1, 2], [1, 2]]}', "entry 2.*listed twice"),
        ('{"top_heads": ', "not valid JSON"),
    ],
)
def test_a_misshapen_file_is_named(tmp_path, content, message):
    path = tmp_path / "heads.json"
    path.write_text(content)
    with pytest.raises(FvbenchError, match=rf"heads\.json.*{message}"):
        read_top_heads(path)
