"""Short ways to write programs. A statement's line in its file is its place in the body plus one."""

from ircli.formats import parse_program


def _lines(body):
    return "\n".join(line.strip() for line in body.replace(";", "\n").strip().splitlines())


def whole(body):
    """Statements are separated by newlines or semicolons."""
    return parse_program(f"program main {{\n{_lines(body)}\n}}", "whole.ir")


def ranks(*bodies):
    return [
        parse_program(f"program main rank({rank}) world({len(bodies)}) {{\n{_lines(body)}\n}}", f"rank{rank}.ir")
        for rank, body in enumerate(bodies)
    ]


def alike(world, body):
    """The rank programs that `body(rank)` spells."""
    return ranks(*map(body, range(world)))


def span(rank, each, world=2):
    return f"{rank * each}:{rank * each + each} of {world * each}"
