import html

import pytest
from markdown_it import MarkdownIt

from fvbench.report.tables import Table, latex, markdown
from tests.report.runs import HOSTILE


@pytest.mark.parametrize("name", [*HOSTILE, "1e3", r"a\|b", "`x` ~~y~~ &amp; ![i](j) _k_"])
def test_a_name_stays_text_when_markdown_is_rendered(name):
    source = markdown(Table(name, [name, "delta"], [[name, "-0.10"]], notes=[name]))
    page = MarkdownIt("js-default", {"html": True}).render(source)
    text = html.escape(name, quote=False)
    for element in ("h2", "th", "td", "li"):
        assert f">{text}</{element}>" in page
    assert ">-0.10</td>" in page


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("<script>", r"\textless{}script\textgreater{}"),
        ("a|b", r"a\textbar{}b"),
        ("50%_x", r"50\%\_x"),
        ("=1+1", "=1+1"),
        (r"\input{x} & $#", r"\textbackslash{}input\{x\} \& \$\#"),
        ("[1] a--b", "{[}1] a-{}-b"),
    ],
)
def test_a_name_stays_text_in_latex(name, expected):
    body = latex(Table("title", ["model", "delta"], [[name, "-0.10"]])).splitlines()[-3]
    assert [cell.strip() for cell in body.removesuffix(r"\\").split(" & ")] == [expected, "-0.10"]


def test_a_line_break_cannot_end_a_latex_comment():
    assert latex(Table("one\ntwo", [], [])) == "% one two\n"
