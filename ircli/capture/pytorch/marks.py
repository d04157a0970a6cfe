"""Notes what `report` needs beside a thread's ops: its allocations, and which of the ops are on side streams."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ircli.capture.patching import patch
from ircli.capture.pytorch.accelerator.streams import streams
from ircli.capture.pytorch.allocations import COLLECTIVE, Allocations
from ircli.capture.pytorch.distributed.async_work import Call
from ircli.capture.pytorch.operators import describe_operator
from ircli.capture.pytorch.steps import Steps
from ircli.capture.pytorch.tensors import list_tensors
from ircli.ir import Builder, Op
from ircli.ops.device import free, on_stream


class Marks:
    """They are kept apart until the end, since the recording looks at its last ops."""

    def __init__(self, builder: Builder) -> None:
        self.allocations = Allocations(builder)
        self._switches: list[tuple[int, int | None]] = []
        streams.follow(lambda: len(builder.ops), self._switches)

    def note_operator(
        self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], operands: list[Any], results: list[Any]
    ) -> None:
        operator = describe_operator(function)
        given = dict(zip(operator.defaults, args)) | kwargs
        written = list_tensors([given.get(name) for name in (*operator.written, *operator.outs)])
        self.allocations.note_call(function._opname, [] if operator.type_only else operands, written + results)
        if function is torch.ops.aten._local_scalar_dense.default and operands[0].is_cuda:
            streams.current.synchronize()

    def note_communication(self, call: Call) -> None:
        received = [tensor for _, tensors in call.results for tensor in tensors]
        self.allocations.note_call(COLLECTIVE, list(call.sent), received)

    def insert(self, ops: Sequence[Op]) -> list[Op]:
        before: defaultdict[int, list[Op]] = defaultdict(list)
        for index, mark in (*self.allocations.list_marks(), *self._list_side_streams(ops)):
            marks = before[min(index, len(ops))]
            if marks and marks[-1].kind is mark.kind is free:
                storages = marks.pop().attrs["storages"] + mark.attrs["storages"]
                mark = mark.replace(attrs=mark.attrs | {"storages": storages})
            marks.append(mark)
        return [each for index in range(len(ops) + 1) for each in (*before.get(index, ()), *ops[index : index + 1])]

    def _list_side_streams(self, ops: Sequence[Op]) -> Iterator[tuple[int, Op]]:
        ends = [*(min(index, len(ops)) for index, _ in self._switches[1:]), len(ops)]
        for (start, reached), end in zip(self._switches, ends):
            if reached is not None and start < end:
                attrs = on_stream.bind({"ops": end - start, "ahead": max(start - reached, 0)}, 0)
                yield start, Op(on_stream, (), (), attrs, ops[start].origin.because(""))


def take_over_allocations(steps: Steps, current: Callable[[], Marks | None]) -> None:
    """`current` gives the calling thread's marks, if it has any."""

    def tell(method: Callable[[Allocations, Any], None], subject: Any) -> None:
        if marks := current():
            method(marks.allocations, subject)

    @patch("resize_", torch.UntypedStorage)
    def _(original: Any, storage: Any, nbytes: int) -> Any:
        returned = original(storage, nbytes)
        tell(Allocations.note_resize, storage)
        return returned

    steps.on_model = lambda model, *_: tell(Allocations.note_model, model)
    for register in (register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        register(lambda optimizer, *_: tell(Allocations.note_optimizer, optimizer))
