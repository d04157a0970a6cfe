"""Names from a user's file stay text: on a terminal, in a CI log, and in Markdown, HTML and JUnit."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

NAMES = [
    "[bold red]mark[/] :smile: [/none]",
    "`` `mark` <script>alert(1)</script> `",
    "a|mark\\|b </td><img src=x onerror=alert(1)> ]]> &amp; [link](x) *em*",
    "mark\n# heading\n```\n::error::forged\r\n  ::warning::forged",
    "\x1b[2J\x1b]0;mark\x07\x9b31m\u202e",
    "::error::mark",
    "mark ##[error]forged ##vso[task.complete]",
    "@mark #12 https://a.example www.a.example :smile:",
]


@pytest.fixture(params=NAMES, ids=range(len(NAMES)))
def named(request, cli):
    """A program and rank programs that hang, in which every name, and that of each file, is hostile."""
    name = request.param
    file = name.replace("/", "")

    def quoted(suffix=""):
        return json.dumps(name + suffix).replace("\\r", "\\u000d")

    origin = f"| from {quoted('.py')}:3 in {quoted('.layer')} why {quoted()}"
    Path(f"{file}.ir").write_text(f"""program {quoted()} mesh(tp=2) {{
        input {quoted("x")} : f32[4, 8@tp]
        param {quoted("w")} : f32[8@tp, 4]
        {quoted("h")} = matmul({quoted("x")}, {quoted("w")}) {origin}
        {quoted("g")} = cumsum({quoted("x")}, axis=1) {origin}
        {quoted("y")} = exp({quoted("h")}) {origin}
        output {quoted("y")}, {quoted("g")}
    }}""")
    Path(file).mkdir()
    for rank in (0, 1):
        Path(file, f"rank{rank}.ir").write_text(f"""program {quoted()} rank({rank}) world(2) {{
            group {quoted()} = [0, 1]
            input {quoted("x")} : f32[4]
            {quoted("s")} = all_reduce({quoted("x")}, group={quoted()}, use_calc_stream=false) {origin}
            {quoted("y")} = exp({quoted("s")}) {origin}
            output {quoted("y")}
        }}""")
    return f"{file}.ir", file


def test_on_a_terminal_and_in_a_log(cli, named, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "30")
    prog, ranks = named
    for code, *command in [
        (0, "partition", prog, "--rank", 0, "-o", "out.ir"),
        (0, "inspect", prog),
        (0, "run", prog, "--seed", 0),
        (1, "report", prog, "--max-recv", 1),
        (1, "report", ranks, "--max-memory", 1),
        (1, "verify", ranks, "--no-github"),
        (1, "verify", prog, ranks, "--no-github"),
        (1, "run", ranks, "--seed", 0),
        (1, "diff", prog, "out.ir"),
        (1, "diff", prog, ranks, "--only", "comm"),
    ]:
        result = cli(*command)
        shown = re.sub(r"\x1b\[(?:0|1|2|3[0-7]|1;3[0-7])m", "", result.out + result.err)  # ircli's own styles
        assert result.code == code and "mark" in shown, (command, shown)
        assert all(line.isprintable() for line in shown.split("\n")), command
        assert not re.search(r"(?m)^\s*::|##\w*\[", shown), command
        assert ("[bold red]mark[" in shown) == ("[bold" in prog), command


def test_in_annotations(cli, named):
    lines = cli("verify", named[1], "--github").err.splitlines()
    (command,) = (line for line in lines if line.lstrip().startswith("::"))
    assert re.fullmatch(r"::error file=[^,:]*mark[^,:]*,line=\d+,title=[^,:]+::.*mark.*", command)
    assert command.isprintable()


def test_in_the_annotations_and_junit_of_a_report(cli, named):
    result = cli("report", named[0], "--max-recv", "tp=1", "--fatal", "all", "--github", "--junit", "out.xml")
    commands = [line for line in result.err.splitlines() if line.lstrip().startswith("::")]
    assert len(commands) == len(ElementTree.parse("out.xml").findall(".//failure")) == 2
    for command in commands:
        assert re.fullmatch(r"::error file=[^,:]*mark[^,:]*,line=3,title=[^,:]+::.*mark.*", command)
        assert command.isprintable()


def test_in_junit(cli, named):
    cli("verify", named[1], "--junit", "out.xml")
    root = ElementTree.parse("out.xml").getroot()
    assert {element.tag for element in root.iter()} == {"testsuites", "testsuite", "testcase", "failure", "skipped"}
    assert "mark" in root.find(".//failure").text


class Outline(HTMLParser):
    """The elements of a page, each with the names of its attributes."""

    def __init__(self, page):
        super().__init__()
        self.elements = []
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, [name for name, _ in attrs]))


def with_plain_names(prog):
    """The same program, in which each name is one word."""
    words = {}
    strings = re.compile(r'"(?:[^"\\]|\\.)*"')
    text = strings.sub(lambda found: words.setdefault(found[0], f"n{len(words)}"), Path(prog).read_text())
    Path("plain.ir").write_text(text)
    return "plain.ir"


def test_in_html(cli, named):
    hostile, plain = (cli("report", prog, "--html", "-").out for prog in (named[0], with_plain_names(named[0])))
    assert "mark" in hostile and Outline(hostile).elements == Outline(plain).elements


def test_in_markdown(cli, named):
    def outline(prog):
        assert cli("partition", prog, "--rank", 0, "--report", "out.md").code == 0
        page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(Path("out.md").read_text())
        return [element for element in Outline(page).elements if element[0] != "code"], page

    (hostile, page), (plain, _) = outline(named[0]), outline(with_plain_names(named[0]))
    assert "mark" in page and hostile == plain
    assert all(line.isprintable() for line in page.split("\n"))
    assert not re.search(r"@|#\d|://|www\.|:smile:", re.sub("(?s)<code.*?</code>", "", page))


@pytest.mark.parametrize("against", [(), ("--baseline", "old.json")])
def test_in_a_comment(cli, named, against):
    def outline(prog):
        Path("edited.ir").write_text(Path(prog).read_text().replace("8@tp", "8"))
        Path("old.json").write_text(cli("report", "edited.ir", "--json").out)
        result = cli("report", prog, *against, "--max-recv", 1, "--markdown", "out.md")
        assert result.code == 1 and not re.search(r"(?m)^\s*::|##\w*\[", result.out + result.err)
        page = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(Path("out.md").read_text())
        return [element for element in Outline(page).elements if element[0] != "code"], page

    (hostile, page), (plain, _) = outline(named[0]), outline(with_plain_names(named[0]))
    assert "mark" in page and hostile == plain
    assert all(line.isprintable() for line in page.replace("\u2003", " ").split("\n"))
    assert not re.search(r"@|#\d|://|www\.|:smile:", re.sub("<code>.*?</code>", "", page))
