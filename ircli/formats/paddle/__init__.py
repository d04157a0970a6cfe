"""Reads PaddlePaddle programs: printed PIR, of the whole program or of one rank, and the same as JSON."""

from __future__ import annotations

from ircli.formats.dropout_masks import add_iteration_steps
from ircli.formats.options import ReadOptions
from ircli.formats.paddle.convert import convert
from ircli.formats.paddle.parsing import json, pir
from ircli.formats.paddle.parsing.dump import Record
from ircli.formats.paddle.parsing.older_ops import upgrade
from ircli.formats.paddle.process_groups import find_rank_context
from ircli.ir import IllFormed, Program
from ircli.support.errors import IllFormedRank

__all__ = ["parse", "read"]


def parse(text: str, file: str) -> list[Record]:
    """The top-level ops of a dump in either form."""
    records = json.parse(text, file) if json.is_json(text) else pir.parse(text, file)
    upgrade(records)
    return records


def read(text: str, file: str, options: ReadOptions) -> Program:
    """The program that a dump stands for. Whatever cannot be read exactly is an InputError."""
    records, context = parse(text, file), find_rank_context(file)
    try:
        program = convert(records, file, options, context)
    except IllFormed as error:
        if context is None:
            raise
        fault = IllFormedRank(error.message, error.location, error.hint)
        fault.rank = context.rank
        raise fault from None
    return program if context is None else add_iteration_steps(program)  # a whole program gets them with its plan
