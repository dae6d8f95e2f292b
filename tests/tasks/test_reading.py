import csv
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fvbench.errors import FvbenchError
from fvbench.tasks.chance import chance_level
from fvbench.tasks.fields import Fields
from fvbench.tasks.reading import read_task
from fvbench.tasks.task import Pair
from fvbench.tasks.text import MAX_FILE_BYTES

PAIRS = (("café", "кофе"), ("猫", "7"))
CSV = "input,output\ncafé,кофе\n猫,7\n"
FIRST, SECOND = '{"input": "café", "output": "кофе"}', '{"input": "猫", "output": 7}'
ARRAY, LINES = f"[{FIRST},\n{SECOND}]\n", f"{FIRST}\n{SECOND}\n"


def saved(folder, name, content):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def parquet(**columns):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer)
    return buffer.getvalue()


def renamed(text, first, second):
    return text.replace("input", first).replace("output", second)


AS_PEOPLE_SAVE_THEM = {
    "clean.csv": CSV,
    "UPPER.CSV": CSV,
    "bom.csv": "\ufeff" + CSV,
    "crlf.csv": CSV.replace("\n", "\r\n"),
    "cr.csv": CSV.replace("\n", "\r"),
    "no-final-newline.csv": CSV.strip(),
    "semicolons.csv": CSV.replace(",", ";"),
    "excel-hint.csv": "sep=;\n" + CSV.replace(",", ";"),
    "tabs.csv": CSV.replace(",", "\t"),
    "clean.tsv": CSV.replace(",", "\t"),
    "spaces.csv": ' Input , OUTPUT\xa0\n café , "кофе"\n猫\xa0, 7 \n',
    "extra-columns.csv": ',output,note,input,note\n0,кофе,"a, b",café,\n1,7,,猫\n',
    "trailing-delimiters.csv": "input,output\ncafé,кофе,,\n猫,7\n",
    "trailing-after-note.csv": "input,output,note\ncafé,кофе,a,\n猫,7,,\n",
    "blank-rows.csv": "\ninput,output\n\ncafé,кофе\n,\n  \n猫,7\n,,\n",
    "title.csv": '"My task, with input; and output\n\n' + CSV,
    "joined.csv": "id,input,output\n1,café,кофе\nid,input,output\n1,猫,7\n",
    "note-row.csv": "input,output,note\ncafé,кофе,\n,,more to come\n猫,7,\n",
    "fenced.csv": f"```csv\n{CSV}```\n",
    "array.json": ARRAY,
    "bom.json": "\ufeff" + ARRAY.replace("\n", "\r\n"),
    "object.json": f'{{"description": "x", "pairs": {ARRAY}}}',
    "keys.json": ARRAY.replace('"input"', '"id": [1], " Input"').replace("output", "OUTPUT"),
    "lines.json": LINES,
    "fenced.json": f"```json\n{ARRAY}```",
    "lines.jsonl": LINES,
    "blank.jsonl": "\ufeff\n" + LINES.replace("\n", "\r\n\r\n"),
    "array.jsonl": ARRAY,
    "mapping.json": '{"café": "кофе", "猫": 7}',
    "lists.json": '[["café", "кофе"], ["猫", 7]]',
    "columns.json": '{"question": ["café", "猫"], "answer": ["кофе", 7]}',
    "column-lists.json": '{"about": "x", "input": ["café", "猫"], "output": [["кофе"], [7]]}',
    "pandas.json": '{"input": {"0": "café", "1": "猫"}, "output": {"0": "кофе", "1": 7}}',
    "split.json": '{"columns": ["output", "input"], "data": [["кофе", "café"], [7, "猫"]]}',
    "header.json": '[["Output", "Input"], ["кофе", "café"], [7, "猫"]]',
    "examples.json": f'{{"keywords": ["a"], "examples": {renamed(ARRAY, "input", "target")}}}',
    "samples.json": f'{{"chance": [], "samples": {renamed(ARRAY, "subject", "object")}}}',
    "completions.jsonl": renamed(LINES, "prompt", "completion"),
    "questions.csv": ",Question,Answer\n0,café,кофе\n1,猫,7\n",
    "own.parquet": parquet(output=["кофе", "7"], size=[1.5, None], input=["café", "猫"]),
    "other.parquet": parquet(id=[1, 2], Source=["café", "猫"], Target=[["кофе"], ["7"]]),
}


@pytest.mark.parametrize("name", AS_PEOPLE_SAVE_THEM)
def test_a_file_as_people_save_it_gives_the_clean_pairs(tmp_path, name):
    assert read_task(saved(tmp_path, name, AS_PEOPLE_SAVE_THEM[name])).pairs == PAIRS


@pytest.mark.parametrize("written", ["NA", "null", "true", "007", "1.50", "1e3", "#", "it’s"])
def test_a_cell_stays_the_text_it_is(tmp_path, written):
    task = read_task(saved(tmp_path, "t.csv", f"input,output\n{written},{written}\n"))
    assert task.pairs == ((written, written),)


@pytest.mark.parametrize("written", ["5", "1.50", "-0", "1E3", "true", "false", "NaN", "9" * 40])
def test_a_json_value_stays_as_written(tmp_path, written):
    task = read_task(saved(tmp_path, "t.jsonl", f'{{"input": "x", "output": {written}}}'))
    assert task.pairs == (("x", written),)


def test_input_and_output_can_be_a_pair_of_antonyms(tmp_path):
    task = read_task(saved(tmp_path, "t.csv", "input,output\ninput,output\n"))
    assert task.pairs == (("input", "output"),)


VALUES = st.text(st.sampled_from("ab7é猫 ,;|\t\n\"'\\`{}\u2028\x85"), min_size=1).filter(
    lambda text: text == text.strip()
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(VALUES, VALUES), min_size=1, max_size=4))
def test_what_standard_writers_write_is_read_back(pairs):
    objects = [Pair(*pair)._asdict() for pair in pairs]
    contents = {
        "t.json": json.dumps(objects),
        "t.jsonl": "\n".join(json.dumps(value, ensure_ascii=False) for value in objects),
    }
    for name, delimiter in {"t.csv": ",", "semicolons.csv": ";", "t.tsv": "\t"}.items():
        table = io.StringIO()
        csv.writer(table, delimiter=delimiter).writerows([Pair._fields, *pairs])
        contents[name] = table.getvalue()
    with tempfile.TemporaryDirectory() as folder:
        for name, content in contents.items():
            assert list(read_task(saved(Path(folder), name, content)).pairs) == pairs


BROKEN = {
    "columns.csv": ("Title\nword;opposite\nhot;cold\n", "row 2: no columns.*'word', 'opposite'"),
    "twice.csv": ("input,output,Output\na,b,c\n", "row 1: duplicate column 'output'"),
    "no-answer.csv": ("Title\ninput,output\n\na,b\nc, \n", "row 5: the answer.*'c' is empty"),
    "short-row.csv": ('input,output\n"a\nb",c\nd\n', "row 4: the answer.*'d' is empty"),
    "no-input.csv": ("input,output\n,b\n", "row 2: the input.*is empty"),
    "ragged.csv": ("input,output\na,b\nc, d,e\n", "row 3: 3 cells.* has 2; put quotes.*','"),
    "all-ragged.csv": ("input,output\na, b,a\nc, d,c\n", "row 2: 3 cells"),
    "pushed.csv": ("input,output,note\nc, d,e,\na,b,\n", "row 2: 4 cells"),
    "open-quote.csv": ('input,output\na,b\n"c,d\ne,f\n', "row 3: a quote is left open"),
    "stray-quote.tsv": ('input\toutput\n"Hi," I said\tI\n', "row 2: a quote.*misplaced"),
    "long-cell.csv": (f"input,output\n{'a' * 200_000},b\n", "row 2: .*too long.*131072"),
    "fenced.csv": ("\n```\ninput,output\na,\n```", "row 4: the answer"),
    "latin.csv": (b"\xef\xbb\xbfinput,output\r\na,b\r\n\xe9,c\r\n", "row 3: not UTF-8"),
    "utf16.tsv": (CSV.encode("utf-16"), "row 1: not UTF-8"),
    "utf16-bare.csv": ("input,output".encode("utf-16-le"), "row 1: holds a NUL.*UTF-8"),
    "header-only.csv": ("input,output\n", "no pairs"),
    "empty.csv": ("\n", "is empty"),
    "book.xlsx": (b"PK\x03\x04", "spreadsheets are not read.*CSV UTF-8"),
    "task.yaml": ("a: b", r"ends in one of \.json"),
    "comma.json": (f"[{FIRST},\n]", "not valid JSON.*trailing comma"),
    "comment.json": (f"// mine\n{ARRAY}", "line 1, column 1: .*comments"),
    "cut.jsonl": (f"{FIRST}\n\n{SECOND[:-1]}", "line 3.*not valid JSON.*at the end"),
    "deep.json": ("[" * 200_000, "nested too deeply"),
    "nested.json": ('{"hot": {"is": "cold"}}', "expected an array.*found the keys 'hot'"),
    "splits.json": (f'{{"train": {ARRAY}, "test": {ARRAY}}}', "rows under each of 'train', 'test'"),
    "details.json": ('{"chance": 0.5, "hot": "cold"}', "expected an array.*'chance', 'hot'"),
    "sorted.jsonl": (
        '{"input": "2 1", "output": [1, 2]}',
        "row 1: the output is a list of numbers",
    ),
    "gap.parquet": (parquet(input=["a"], output=[float("nan")]), "row 1: the output is empty"),
    "triples.json": ('[["hot", "cold", "warm"]]', "row 1: not an object"),
    "low.csv": ("a,b\nhot,cold\nquestion,answer\nup,down\n", r"row 1: .*low.csv#input=a,output=b'"),
    "columns.json": ('{"a": [1, 2, 3], "b": [4, 5, 6]}', "#input=a,output=b'"),
    "choices.jsonl": ('{"question": "a", "choices": [], "answer": 0}', "#input=A,output=B'"),
    "names.parquet": (parquet(word=["a"], opposite=["b"]), "#input=word,output=opposite'"),
    "null.parquet": (parquet(input=["a", "b"], output=["c", None]), "row 2: the output is empty"),
    "text.parquet": (CSV, "not a Parquet file"),
    "leakproof.json": (f'{{"leakproof": "no", "pairs": {ARRAY}}}', "'leakproof' must be true or"),
    "key.json": (f'[{FIRST}, {{"input": "a", "answer": "b"}}]', "row 2: no 'output'.*'answer'"),
    "null.jsonl": (f'{FIRST}\n{{"input": "a", "output": null}}', "row 2: the output is empty"),
    "many.jsonl": ('{"input": ["a", "b"], "output": "c"}', "row 1: the input is a list"),
    "none.jsonl": ('{"input": "a", "output": []}', "row 1: the answer.*is empty"),
    "twice.jsonl": ('{"input": "a", "output": "b", "Output": "c"}', "row 1: .*given twice"),
    "half.jsonl": ('{"input": "\\ud83d", "output": "b"}', "row 1: .*half of a character"),
    "chance.json": (f'{{"chance": 50, "pairs": {ARRAY}}}', "'chance' must be.*'50'"),
    "chance-word.json": (f'{{"chance": "low", "pairs": {ARRAY}}}', "'chance' must be.*'low'"),
    "origin.json": (f'{{"origin": [], "pairs": {ARRAY}}}', "'origin' must be"),
    "sibling.json": (f'{{"instructions": "gone", "pairs": {ARRAY}}}', "'instructions' must be"),
    "inline.json": (f'{{"instructions": ["Do it"], "pairs": {ARRAY}}}', "inline.instructions.txt"),
    "sentence.json": (f'{{"instructions": "{"Do it. " * 50}", "pairs": {ARRAY}}}', "one a line"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_gets_one_line_with_file_row_and_cause(tmp_path, name):
    content, message = BROKEN[name]
    path = saved(tmp_path, name, content)
    with pytest.raises(FvbenchError, match=message) as caught:
        read_task(path)
    assert str(caught.value).startswith(str(path))
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", renamed(CSV, "Word", "Sense")),
        ("t.json", f'{{"rows": {renamed(ARRAY, "word", "sense")}}}'),
        ("t.json", '{"word": ["café", "猫"], "sense": ["кофе", 7]}'),
        ("t.parquet", parquet(input=["a", "b"], word=["café", "猫"], sense=["кофе", "7"])),
    ],
    ids=["csv", "rows", "columns", "parquet"],
)
def test_named_fields_are_read(tmp_path, name, content):
    assert read_task(saved(tmp_path, name, content), Fields("word", "sense")).pairs == PAIRS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "input,output\nBig,small\nup,down\nBig,little\nBig,small\n"),
        ("t.json", '{"Big": ["small", "little"], "up": "down"}'),
        ("t.json", '{"Big": "small", "up": "down", "Big": "little"}'),
        ("t.jsonl", '{"x": "Big", "y": ["small", "little"]}\n{"x": "up", "y": "down"}'),
    ],
)
def test_an_input_with_several_answers_is_one_item(tmp_path, name, content):
    task = read_task(saved(tmp_path, name, content))
    assert task.answers == {"Big": ["small", "little"], "up": ["down"]}
    assert sorted([*task.split.train, *task.split.test]) == [("Big", "small"), ("up", "down")]


def test_a_header_at_the_top_wins_over_a_pair_that_looks_like_one(tmp_path):
    task = read_task(saved(tmp_path, "t.csv", "source,target\nhot,cold\noutput,input\nup,down\n"))
    assert task.pairs == (("hot", "cold"), ("output", "input"), ("up", "down"))


def test_chance_and_the_split_can_be_stated_beside_other_tools_rows(tmp_path):
    text = f'{{"chance": 0.75, "leakproof": true, "instructions": "Do it", "examples": {ARRAY}}}'
    task = read_task(saved(tmp_path, "t.json", text))
    assert (task.chance, task.leakproof) == (0.75, True)


def test_a_float_keeps_its_shortest_text(tmp_path):
    content = parquet(input=["a"], output=pyarrow.array([0.1], pyarrow.float32()))
    assert read_task(saved(tmp_path, "t.parquet", content)).pairs == (("a", "0.1"),)


def test_a_leakproof_split_stays_at_three_tenths_beside_a_long_chain_of_pairs(tmp_path):
    chain = [[f"w{a}", f"w{b}"] for n in range(5000) for a, b in [(n, n + 1), (n + 1, n)]]
    rows = chain + [[f"x{n}", "y"] for n in range(4999)]
    task = read_task(saved(tmp_path, "t.json", json.dumps({"leakproof": True, "pairs": rows})))
    assert (len(task.split.test), task.leaked_share(task.split.test)) == (3000, 0)


def test_a_small_parquet_file_that_unpacks_beyond_the_limit_is_refused(tmp_path):
    content = parquet(input=["a" * 100_000] * 700, output=["b"] * 700)
    with pytest.raises(FvbenchError, match="limit of 64 MiB"):
        read_task(saved(tmp_path, "t.parquet", content))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FvbenchError, match=r"cannot read .*gone\.csv"):
        read_task(tmp_path / "gone.csv")


def test_a_file_beyond_the_limit_is_refused(tmp_path):
    path = tmp_path / "huge.csv"
    with path.open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(FvbenchError, match="limit of 64 MiB"):
        read_task(path)


def test_a_hundred_thousand_pairs_are_read(tmp_path):
    rows = "".join(f"word{number},{number}\n" for number in range(100_000))
    pairs = read_task(saved(tmp_path, "big.csv", "input,output\n" + rows)).pairs
    assert (len(pairs), pairs[-1]) == (100_000, ("word99999", "99999"))


def test_a_users_file_gets_its_name_origin_and_chance(tmp_path):
    task = read_task(saved(tmp_path, "my.task.csv", "input,output\na,x\nb,x\nc,x\nd,y\n"))
    assert (task.name, task.origin, task.chance) == ("my.task", "file my.task.csv", 0.75)
    assert not task.instructions


def test_a_json_object_states_origin_chance_and_whose_instructions_it_shares(tmp_path):
    details = '"origin": "generated", "chance": 0.125, "instructions": "t_3"'
    path = saved(tmp_path, "t_5.json", f'{{{details}, "pairs": {ARRAY}}}')
    saved(tmp_path, "t_3.instructions.json", '{"short": ["shared"]}')
    task = read_task(path)
    assert (task.origin, task.chance) == ("generated", 0.125)
    assert task.instructions == {"short": ("shared",)}
    saved(tmp_path, "t_5.instructions.json", '{"short": ["own"]}')
    assert read_task(path).instructions == {"short": ("own",)}


def test_chance_is_one_in_k_only_where_the_answer_is_among_k_listed_words():
    assert chance_level([Pair(f"a, b{n}, c, d", f"b{n}") for n in range(10)]) == 0.25
    assert chance_level([Pair(f"a, b{n}, c, d", f"B{n}") for n in range(10)]) == 0.1
    assert chance_level([Pair(f"b{n}", f"b{n}") for n in range(10)]) == 0.1


def test_chance_is_a_random_name_or_word_where_the_answer_stands_in_a_sentence():
    assert chance_level([Pair(f"so Ann{n} Li met Bo", f"Ann{n} Li") for n in range(10)]) == 0.5
    assert chance_level([Pair(f"a b{n} c d", f"b{n}") for n in range(10)]) == 0.25


def test_chance_counts_an_answer_once_for_each_input_that_accepts_it():
    pairs = [Pair(f"w{n}", answer) for n in range(10) for answer in (f"own{n}", f"half{n % 2}")]
    assert chance_level(pairs) == 0.5


def test_only_a_leakproof_task_leaves_the_papers_split(tmp_path):
    rows = [[f"{x}{n}", f"{y}{n}"] for n in range(40) for x, y in ("ab", "ba", "AB")]
    plain = read_task(saved(tmp_path, "a.json", json.dumps(rows)))
    tight = read_task(saved(tmp_path, "b.json", json.dumps({"leakproof": True, "pairs": rows})))
    order = np.random.RandomState(42).permutation(120)
    assert plain.split.test == [tuple(rows[index]) for index in order[:36]]
    assert plain.leaked_share(plain.split.test) > 0.7
    assert (len(tight.split.test), tight.leaked_share(tight.split.test)) == (36, 0)
    assert tight.fingerprint != plain.fingerprint
