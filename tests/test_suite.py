import re

import pytest

from fvbench.errors import FvbenchError
from fvbench.files import BUNDLED
from fvbench.suite import PROFILES, Sizes, Suite, load_suite, parse_assignments


@pytest.mark.parametrize("profile", PROFILES)
def test_every_profile_loads_with_a_lineage(profile):
    suite = load_suite(None, {"profile": profile})
    assert (suite.profile, len(suite.models[0])) == (profile, 2)


def test_overrides_beat_the_file_which_beats_the_profile(tmp_path):
    file = tmp_path / "suite.toml"
    file.write_text('profile = "paper"\nseed = 1\n[sizes]\nheads = 7\nshots = 2', "utf-8-sig")
    suite = load_suite(file, {"sizes": {"heads": 9}})
    assert (suite.sizes.heads, suite.sizes.shots, suite.seed) == (9, 2, 1)
    assert suite.sizes.test_items == "all"


def test_paths_are_relative_to_the_file_and_names_stay_names(tmp_path):
    (tmp_path / "tuned").mkdir()
    (tmp_path / "mine.csv").touch()
    file = tmp_path / "suite.toml"
    file.write_text('models = ["org/base, tuned"]\ntasks = ["mine.csv", "antonym"]')
    suite = load_suite(file)
    assert suite.models == [["org/base", str(tmp_path / "tuned")]]
    assert suite.tasks == [str(tmp_path / "mine.csv"), "antonym"]


def test_assignments_are_toml_or_else_text():
    found = parse_assignments(["sizes.heads=4", "sizes.search=exact", 'settings=["shuffled"]'])
    assert found == {"sizes": {"heads": 4, "search": "exact"}, "settings": ["shuffled"]}


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("sizes.haeds=3", "unknown suite key 'sizes.haeds'.*'sizes.heads'"),
        ("test_items=3", "unknown suite key 'test_items'.*'sizes.test_items'"),
        ("sizes.heads=0", "suite key sizes.heads: .*greater than 0"),
        ("tolerance=inf", "suite key tolerance: .*finite"),
        ("dtype=float", "suite key dtype: .*'float32'"),
        ('models=["a,a"]', "names a model twice"),
        ('models=["a,"]', "name is missing"),
        ("profile=quik", "unknown profile 'quik'.*'quick'"),
        ("seed", "expected KEY=VALUE"),
    ],
)
def test_a_bad_setting_gets_one_line(assignment, message):
    with pytest.raises(FvbenchError, match=rf"\A.*{message}.*\Z"):
        load_suite(None, parse_assignments([assignment]))


@pytest.mark.parametrize("content", [None, b"seed = ", b"\xff\xfe"])
def test_an_unreadable_file_is_named(tmp_path, content):
    if content:
        (tmp_path / "suite.toml").write_bytes(content)
    with pytest.raises(FvbenchError, match=r"cannot read the suite .*suite\.toml"):
        load_suite(tmp_path / "suite.toml")


def test_the_manual_has_every_key_and_flag():
    manual = (BUNDLED / "docs" / "suites.md").read_text()
    flags = re.findall(r'add\(\s*"(--fv-[a-z-]+)"', (BUNDLED / "fvbench" / "plugin.py").read_text())
    names = [*Suite.model_fields, *Sizes.model_fields, *flags]
    assert flags
    assert [name for name in names if not re.search(rf"\| `{name}[`. ]", manual)] == []
