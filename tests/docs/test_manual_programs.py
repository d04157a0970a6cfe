import re
from pathlib import Path

from ircli.formats import parse_program, write
from ircli.formats.plan.apply import load_plan

DOCS = Path(__file__).parents[2] / "docs"


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)


def test_each_yaml_example_converts_to_the_text_beside_it():
    programs = [example for example in examples("formats.md", "yaml") if "ops:" in example]
    converted = [write(parse_program(example), origins=False) for example in programs]
    assert len(converted) == 4
    # Modules are read but never written, so that text is compared in its flat form.
    texts = examples("formats.md", "ir")
    assert converted == [write(parse_program(text), origins=False) if "module " in text else text for text in texts]


def test_the_example_plan_is_valid(tmp_path):
    (example,) = examples("plans.md", "yaml")
    (tmp_path / "plan.yaml").write_text(example)
    assert load_plan(tmp_path / "plan.yaml").mesh == {"pp": 2, "dp": 2, "tp": 2}
