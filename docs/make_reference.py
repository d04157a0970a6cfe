"""Writes ops.md, passes.md and the schemas from the declarations: ./dev python docs/make_reference.py"""

import inspect
import textwrap
from pathlib import Path

import ircli.ops
from ircli.ir import OpDef
from ircli.pipeline import all_passes, pipeline_files, read_pipeline
from ircli.verify.proof.lemmas import LEMMAS
from ircli.verify.proof.lemmas.identities import IDENTITIES

NOTE = "<!-- Written by make_reference.py. Edit the declarations, and run it again. -->"


def ops_page():
    lines = [NOTE, "# Ops", ""]
    lines += [
        "Operands come before the `;` and attributes after it. `?` marks an optional operand, and `...` any number.",
        "An operand is a value or a number. Shapes broadcast as in NumPy. Dtypes are promoted as in PyTorch: a number",
        "or an integer tensor never widens a float. A *composite* is defined by other ops, and is decomposed only when",
        "a layout or a gradient needs that. `ircli list ops` prints the same list, with the ops of your plug-ins.",
    ]
    families = [family for family in vars(ircli.ops).values() if inspect.ismodule(family)]
    owners = {}
    for family in sorted(families, key=lambda family: family.__name__):
        source = Path(family.__file__).read_text()
        for name, op in vars(family).items():
            if isinstance(op, OpDef) and (f"\n{name} = " in source or f"\n{name}: OpDef = " in source):
                owners.setdefault(family, {})[op.name] = op
    for family, ops in owners.items():
        lines += ["", f"## {family.__name__.rpartition('.')[2].replace('_', ' ').capitalize()}", ""]
        lines += [family.__doc__.strip(), "", "| op | meaning |", "|---|---|"]
        for _, op in sorted(ops.items()):
            meaning = op.doc.replace("|", "\\|").replace("*", "\\*")
            lines.append(f"| `{op.signature}` | {meaning}{' *Composite.*' if op.expansion else ''} |")
    return "\n".join(lines) + "\n"


def passes_page():
    lines = [NOTE, "# Passes and pipelines", ""]
    lines += [
        "`--pipeline NAME|FILE` chooses a list of passes, and `-p NAME:OPTION=VALUE,...` gives them one by one.",
        "`--print-after NAME|all` shows the IR between them, and `--verify-each` checks it after each. A pipeline file",
        "is YAML with a list `passes`, whose entries read `dce`, `backward:loss=loss` or `backward: {loss: loss}`.",
        "A pipeline runs once up to its first pass that has a `rank` option, and once per rank from there.",
        "",
        "| pipeline | purpose | passes |",
        "|---|---|---|",
    ]
    for name in pipeline_files():
        description, steps = read_pipeline(name)
        lines.append(f"| `{name}` | {description} | {', '.join(f'[{s.name}](#{s.name})' for s in steps)} |")
    for name, step in all_passes().items():
        if step.__module__.startswith("ircli.passes"):
            text, _, example = step.describe().partition("\nBefore:\n")
            before, _, after = example.partition("\nAfter:\n")
            options = ", ".join(f"`{o}` ({kind}, default {getattr(step, o)})" for o, kind in step.options().items())
            lines += ["", f"## {name}", "", text.strip(), "", *([f"Options: {options}.", ""] if options else [])]
            lines += ["```", textwrap.dedent(before), "# becomes:", textwrap.dedent(after), "```"]
    return "\n".join(lines) + "\n"


def proof_page():
    """Only the table of lemmas is generated."""
    header = "| lemma | what it derives, and why that holds |\n|---|---|\n"
    before, _, rest = Path(__file__).with_name("proof.md").read_text().partition(header)
    rows = "".join(
        f"| {each.name} | {' '.join(each.why.split())} |\n"
        for each in LEMMAS
        if each.derive not in [identity.derive for identity in IDENTITIES]
    )
    return f"{before}{header}{rows}\n{rest[rest.index('#') :]}"


PAGES = {"ops.md": ops_page, "passes.md": passes_page, "proof.md": proof_page}

if __name__ == "__main__":
    for file, page in PAGES.items():
        Path(__file__).with_name(file).write_text(page())
    import make_schemas

    make_schemas.write()
