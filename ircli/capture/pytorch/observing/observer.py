"""One rank's training steps: parameters, batches, gradients and what the optimizers do."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ircli.capture.locations import list_user_lines
from ircli.capture.observations import Batch, DrawKey, Observation, Parameter, Snapshot, Update, Watch
from ircli.capture.pytorch.accelerator import run_operator
from ircli.capture.pytorch.accelerator.generators import describe_generator
from ircli.capture.pytorch.accelerator.graphs import replayed
from ircli.capture.pytorch.distributed.async_work import Transport
from ircli.capture.pytorch.observing.parameters import Parameters, is_parameter, list_function_inputs
from ircli.capture.pytorch.observing.snapshots import Snapshots, digest_of, has_elements, local_of, to_array
from ircli.capture.pytorch.observing.substitutes import Call, without_dropout
from ircli.capture.pytorch.observing.values import Values
from ircli.capture.pytorch.operators import describe_operator
from ircli.capture.pytorch.steps import Steps
from ircli.capture.pytorch.tensors import list_tensors
from ircli.capture.pytorch.widening import run_widened, unwatched, widening

_ATEN = torch.ops.aten
_COPIES = (_ATEN.clone, _ATEN.copy_, _ATEN.cat, _ATEN._foreach_copy_, _ATEN._to_copy, _ATEN.record_stream)
_LAYERS = (_ATEN.mm, _ATEN.addmm, _ATEN.mv, _ATEN.bmm, _ATEN.embedding, _ATEN.convolution)
MADE_AT = "_ircli_made_at"
_HOST_READS = (_ATEN._local_scalar_dense, _ATEN.equal, _ATEN.allclose)


class _Pending(NamedTuple):
    """An optimizer's step that is under way."""

    tensors: list[tuple[Tensor, Snapshot, Snapshot | None, dict[str, Any]]]
    calls: int
    backwards: int


class Observer:
    """Training starts with the first module that is called, or with the first use of a parameter."""

    def __init__(self, watch: Watch, steps: Steps, transport: Transport) -> None:
        self._watch, self._steps, self._transport, self._memory = watch, steps, transport, transport.memory
        self._observation, self._parameters = Observation(), Parameters()
        self._snapshots = Snapshots(watch.folder, self._memory)
        self._values = Values(self._observation, self._snapshots)
        self._memory.on_data = self._values.note_data
        self._has_started = self._has_optimizer = False
        self._pending: list[_Pending | None] = []  # None for an optimizer whose work another does
        self._backwards, self._backward_step = 0, 0
        self._mask: weakref.ref[Any] | None = None  # the storage of the latest dropout's
        widening.may_begin = True

    @property
    def _is_observing(self) -> bool:
        return self._has_started and self._steps.step <= self._watch.steps

    def _start(self) -> None:
        self._has_started, self._parameters = True, Parameters()
        self._observation.batches.clear()
        with torch._C.DisableTorchFunction():
            found = [(tensor, each) for tensor, each in self._parameters.find_all() if has_elements(tensor)]
        for tensor, parameter in found:
            self._feed_parameter(tensor, parameter)
        for tensor, parameter in found:
            self._snapshots.give_own_value(tensor)
            parameter.start = self._snapshots.take(tensor)
        with unwatched():
            for contents, storage, window in self._memory.list_written():
                if window.dtype.is_floating_point and storage.device.type == "cpu" and window.stop <= storage.nbytes():
                    name = contents.value.name
                    self._observation.state[name] = self._snapshots.take_data(window.on(storage), name)
        widening.is_on = True

    def _feed_parameter(self, tensor: Tensor, parameter: Parameter) -> None:
        """The feed has the names of a finished run, in which one of several models has a prefix."""
        for name in self._parameters.list_names(parameter):
            if digest := self._watch.feed.parameters.get(name):
                with unwatched():
                    local, fed = local_of(tensor).detach(), self._snapshots.load(digest)
                    if local.shape == fed.shape:
                        local.copy_(fed)
                return

    def finish(self, is_cut: bool) -> Observation:
        self._notice_update()
        observation = self._observation
        observation.steps = min(self._steps.completed, self._watch.steps)
        # Trainers may put off the gathering of new weights until they are read, so the end counts only if it must.
        if self._steps.completed == observation.steps and not (self._has_optimizer and is_cut):
            for tensor, parameter in self._parameters.list_known():
                if not parameter.reads or not has_elements(tensor):
                    continue
                if self._has_optimizer and observation.steps > 1:
                    parameter.left = self._snapshots.take(tensor)
                else:
                    parameter.end = self._snapshots.take(tensor)
        observation.parameters = self._parameters.list_used()
        observation.rounded, observation.has_halves = widening.rounded, widening.has_halves
        return observation

    @replayed
    def enter_model(self, module: Any, arguments: Mapping[str, Any]) -> None:
        if not self._has_started or (not self._backwards and module is not None and self._parameters.is_new(module)):
            self._start()  # what ran before this model was made, or wrapped, was no training
        if self._notice_update():
            self._steps.note_work()
        if not self._is_observing:
            widening.is_on = widening.may_begin = False
            return
        for name, tensor in _list_batch(arguments):
            callee = "" if module is None else type(module).__name__
            batch = Batch(self._steps.step, callee, name, self._snapshots.take(tensor))
            self._observation.batches.append(batch)

    @property
    def _may_update_by_hand(self) -> bool:
        is_after_backward = self._backward_step == self._steps.step and not self._steps.is_between_steps
        return is_after_backward and not (self._has_optimizer or self._steps.depth)

    def _notice_update(self) -> bool:
        """Ends the step if a parameter has changed though no operator wrote it: by a collective, or as `p.data = x`."""
        if not (self._is_observing and self._may_update_by_hand):
            return False
        with torch._C.DisableTorchFunction():
            changed = [tensor for tensor, each in self._parameters.list_known() if self._has_changed(tensor, each)]
            for tensor in changed:
                self._parameters.note(tensor)  # it may have another storage
        if changed:
            self._steps.complete()
        return bool(changed)

    def _has_changed(self, tensor: Tensor, parameter: Parameter) -> bool:
        read = parameter.reads.get(self._steps.step)
        if not (read and tensor.requires_grad and has_elements(tensor)) or self._memory.is_in_use(local_of(tensor)):
            return False
        if read.value == self._snapshots.name_value(tensor):
            return False
        now = self._snapshots.take(tensor)
        return now.shape == read.shape and now.digest != read.digest

    @replayed
    def enter_backward(self, roots: Sequence[Any]) -> None:
        if self._notice_update():
            self._steps.note_work()
        self._backwards, self._backward_step = self._backwards + 1, self._steps.step
        if self._is_observing and not self._has_optimizer:
            with torch._C.DisableTorchFunction():
                for tensor in filter(
                    has_elements, list_function_inputs(roots)
                ):  # a collective may be all that reads it
                    reads = self._parameters.note(tensor).reads
                    reads[self._steps.step] = reads.get(self._steps.step) or self._snapshots.take(tensor)
        for root in roots if self._is_observing else ():
            if isinstance(root, Tensor) and root.numel() == 1 and has_elements(root):
                self._observation.losses.append((self._steps.step, self._snapshots.take(root), list_user_lines()))

    @replayed
    def enter_optimizer(self, optimizer: Any) -> None:
        self.expect_optimizer()
        if not self._has_started:  # the step is in a closure
            self._start()
        self._pending[:] = [None] * len(self._pending)
        tensors = []
        for group in optimizer.param_groups if self._is_observing else ():
            settings = {name: value for name, value in group.items() if isinstance(value, int | float | tuple)}
            for tensor in filter(has_elements, group["params"]):
                tensors.append((tensor, self._snapshots.take(tensor), self._take_gradient(tensor), settings))
        self._pending.append(_Pending(tensors, self._transport.calls, self._backwards))

    def expect_optimizer(self) -> None:
        self._has_optimizer = True

    def _take_gradient(self, tensor: Tensor) -> Snapshot | None:
        return None if tensor.grad is None or not has_elements(tensor.grad) else self._snapshots.take(tensor.grad)

    @replayed
    def leave_optimizer(self, optimizer: Any) -> None:
        if (pending := self._pending.pop()) is None or not self._is_observing:
            return
        for tensor, before, gradient, settings in pending.tensors:
            if self._backwards > pending.backwards:  # in a closure
                gradient = self._take_gradient(tensor)
            with torch._C.DisableTorchFunction():
                updates = self._parameters.note(tensor).updates
            after, talks = self._snapshots.take(tensor), self._transport.calls > pending.calls
            update = Update(before, gradient, after, settings, getattr(optimizer, MADE_AT, None), talks)
            updates[self._steps.step] = updates.get(self._steps.step, update)._replace(after=after)

    def read_on_host(self, tensor: Tensor) -> None:
        if self._is_observing and has_elements(tensor):
            self._values.note_host_read(tensor)

    def note_operands(self, operands: Sequence[Tensor]) -> None:
        if self._is_observing:
            with torch._C.DisableTorchFunction():
                for tensor in filter(is_parameter, operands):
                    self._parameters.note(tensor)

    def substitute(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call:
        if self._is_observing and not self._watch.keeps_dropout and (call := without_dropout(function, args, kwargs)):
            self._observation.has_dropout = True
            self._mask = weakref.ref(args[0].untyped_storage()) if call[0] is not function else None
            return call
        return function, args, kwargs

    def run(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        operands: list[Tensor],
        record: Callable[..., bool],
    ) -> Any:
        """Runs an operator on plain tensors, and has it recorded."""
        operator = describe_operator(function)
        given = dict(zip(operator.defaults, args)) | kwargs
        written = list_tensors([given.get(name) for name in (*operator.list_written(given), *operator.outs)])
        computes = not (function.is_view or operator.type_only or torch.Tag.inplace_view in function.tags)
        if computes and function.overloadpacket not in _COPIES and torch.is_grad_enabled():
            self._note_training(function, operands)
        self.note_operands(operands)
        frames = self._values.find_frames() if self._is_observing else ()
        with torch._C.DisableTorchFunction():
            if computes:
                self._observe_operands(function, operands, written, frames)
            key = self._values.count_draw() if operator.draws(given) else None
        run: Callable[..., Any] | None = run_widened if widening.is_on else None
        if key and key in self._watch.feed.draws:
            run = partial(self._draw, key)
        returned, results = run_operator(function, args, kwargs, operands, run)
        if not record(function, args, kwargs, operands, results):
            return returned
        with torch._C.DisableTorchFunction():
            if key and (self._is_observing or not self._has_started):
                self._values.note_draw(key, written or results)
            if computes and self._is_observing:
                self._values.take_fingerprints([*written, *results], frames)
        return returned

    def _note_training(self, function: Any, operands: Sequence[Tensor]) -> None:
        """A script may call no module at all."""
        may_begin = self._steps.is_between_steps or not self._has_started
        if not (may_begin or self._may_update_by_hand) or torch._C._current_graph_task_id() >= 0:
            return
        shown = (x if x._base is None else x._base for x in operands if x.requires_grad)
        if not any(x.is_leaf or (not self._has_started and isinstance(x.grad_fn, BackwardCFunction)) for x in shown):
            return
        if may_begin:
            self._steps.note_work()
        is_layer = function.overloadpacket in _LAYERS
        rows = [x for x in operands if not x.requires_grad] if is_layer else []
        self.enter_model(None, {f"{function}.{index}": x for index, x in enumerate(rows)})

    def _observe_operands(self, function: Any, operands: list[Tensor], written: list[Tensor], frames: Any) -> None:
        if not self._is_observing:
            for tensor in () if self._has_started else written:
                self._snapshots.name_value(tensor)  # data is kept before it is overwritten
            return
        is_copy = function.overloadpacket in _COPIES or function.namespace == "fsdp"
        read = [x for x in operands if not (is_copy and any(x is other for other in written))]
        self._values.take_fingerprints(read, frames)
        if function.overloadpacket in _HOST_READS:
            for tensor in operands:
                self._values.note_host_read(tensor)
        if self._mask and len(operands) == 2 and operands[1].untyped_storage() is self._mask():
            self._observation.dropouts[digest_of(to_array(operands[0]))] = describe_generator(operands[0])
            self._mask = None
        if self._steps.is_between_steps or self._pending or torch._C._current_graph_task_id() >= 0:
            return
        shown = (tensor for x in written for tensor, _ in self._parameters.find_shown(x))
        if self._may_update_by_hand and any(tensor.requires_grad for tensor in shown):
            self._steps.complete()  # the script updates its parameters by hand
            return
        if not is_copy or (function is _ATEN._to_copy.default and torch.is_grad_enabled()):
            for operand in (x for x in operands if not any(x is other for other in written)):
                self._note_reads(operand)

    def _note_reads(self, operand: Tensor) -> None:
        """A step's last read counts, since a dry run or an evaluation may come before it."""
        for tensor, parameter in self._parameters.find_shown(operand):
            last = parameter.reads.get(self._steps.step)
            is_new = last is None or last.value != self._snapshots.name_value(tensor)
            if is_new and not self._memory.is_in_use(local_of(tensor)):
                parameter.reads[self._steps.step] = self._snapshots.take(tensor)

    def _draw(self, key: DrawKey, function: Any, *args: Any, **kwargs: Any) -> Any:
        """A new tensor may also have more rows than the script has asked for."""
        drawn, fed = function(*args, **kwargs), self._snapshots.load(self._watch.feed.draws[key])
        if not isinstance(drawn, Tensor):
            return drawn
        if drawn.shape == fed.shape:
            return drawn.copy_(fed)
        return drawn if function._schema.is_mutable else fed.to(drawn.dtype)


def _list_batch(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in arguments.items():
        if isinstance(value, Mapping | list | tuple):
            entries = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from _list_batch({f"{name}.{key}": entry for key, entry in entries})
        elif isinstance(value, Tensor) and value.ndim and not value.requires_grad and has_elements(value):
            yield name, value
