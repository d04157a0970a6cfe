"""CUDA graphs. Stream capture keeps the GPU's operators, calls and waits without running them, and a replay runs them.

So a replay is recorded as eager running would be. What the host does during stream capture happens once, at that time.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial, wraps
from itertools import count
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from ircli.capture.locations import callers
from ircli.capture.patching import patch, replace
from ircli.capture.pytorch.accelerator.placement import CPU, choose_device, known_device, mark_results, thread
from ircli.capture.pytorch.distributed.handles import Work
from ircli.capture.pytorch.tensors import Window, list_tensors
from ircli.ir import Origin

F = TypeVar("F", bound=Callable[..., None])
_POOLS = count(1)


class _Thread(threading.local):
    capturing: Graph | None = None
    replayed: Origin | None = None  # where the operator that is being replayed was captured


graphs = _Thread()


class _Buffer:
    """A storage that a graph uses. One that the graph has made lasts only while the script or a replay needs it."""

    def __init__(self, storage: Any, is_made: bool) -> None:
        self.find: Callable[[], Any] = weakref.ref(storage) if is_made else lambda: storage
        self.last_node = 0


@dataclass(frozen=True)
class _Slot:
    """A tensor as it was during stream capture."""

    buffer: _Buffer
    window: Window
    shape: torch.Size
    is_conjugate: bool
    fake_mode: Any


def _view_storage(storage: Any, like: Tensor | _Slot, window: Window) -> Tensor:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        tensor = torch.empty(0, dtype=window.dtype, device=storage.device)
        tensor.set_(storage, window.start // window.dtype.itemsize, like.shape, window.strides)
        fake_mode = getattr(like, "fake_mode", None)
        return FakeTensor(fake_mode, tensor, CPU) if fake_mode else tensor


class _Replay:
    def __init__(self) -> None:
        self.storages: dict[_Buffer, Any] = {}
        self.works: dict[object, Any] = {}
        self.freed: list[Any] = []

    def read(self, slot: _Slot) -> Tensor:
        """FSDP frees storages, and allocates them again, without an operator."""
        storage = self.storages[slot.buffer] if slot.buffer in self.storages else slot.buffer.find()
        if storage.nbytes() < slot.window.stop:
            if not storage.nbytes():
                self.freed.append(storage)
            storage.resize_(slot.window.stop)
        tensor = _view_storage(storage, slot, slot.window)
        torch._C._set_conj(tensor, slot.is_conjugate)
        return tensor

    def write(self, slot: _Slot, result: Tensor) -> None:
        if slot.buffer.find() is None:
            is_laid_out = Window.of(result) == slot.window
            storage = result.untyped_storage() if is_laid_out else result.new_empty(0).untyped_storage()
            self.storages[slot.buffer] = storage
            if is_laid_out:
                return
        self.read(slot).copy_(result)


@dataclass(frozen=True)
class _Node:
    """`run` takes the replay, and then `args` and `kwargs` with a tensor for each slot."""

    run: Callable[..., object]
    args: Any
    kwargs: Any
    buffers: list[_Buffer]
    origin: Origin | None


class Graph:
    """`torch.cuda.CUDAGraph` and `torch.accelerator.Graph`."""

    def __init__(self, keep_graph: bool = False, **options: Any) -> None:
        self._pool = _make_pool_handle()
        self.reset()

    def reset(self) -> None:
        self._nodes: list[_Node] | None = None
        self._buffers: weakref.WeakKeyDictionary[Any, _Buffer] = weakref.WeakKeyDictionary()

    def capture_begin(self, *args: Any, **kwargs: Any) -> None:
        self.reset()
        self._nodes, graphs.capturing = [], self

    def capture_end(self, *details: Any) -> None:
        graphs.capturing = None

    __enter__, __exit__ = capture_begin, capture_end

    def pool(self) -> tuple[int, int]:
        return self._pool

    def instantiate(self, *args: Any) -> None:
        pass

    register_generator_state = enable_debug_mode = debug_dump = instantiate

    def replay(self) -> None:
        """The nodes were captured beneath autograd, autocast and the function modes."""
        if self._nodes is None:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        replay = _Replay()
        with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
            try:
                for number, node in enumerate(self._nodes):
                    args, kwargs = tree_map_only(_Slot, replay.read, (node.args, node.kwargs))
                    graphs.replayed = node.origin
                    node.run(replay, *args, **kwargs)
                    for buffer in node.buffers:
                        if buffer.last_node == number:
                            replay.storages.pop(buffer, None)
            finally:
                graphs.replayed = None
        for storage in replay.freed:
            storage.resize_(0)

    def add_node(
        self, run: Callable[..., object], args: Any = (), kwargs: Any = None, origin: Origin | None = None
    ) -> None:
        assert self._nodes is not None
        buffers = [self.make_slot(tensor).buffer for tensor in list_tensors((args, kwargs))]
        args, kwargs = tree_map_only(Tensor, self.make_slot, (args, kwargs or {}))
        self._nodes.append(_Node(run, args, kwargs, buffers, origin))

    def make_slot(self, tensor: Tensor, is_made: bool = False) -> _Slot:
        assert self._nodes is not None
        storage = tensor.untyped_storage()
        if storage not in self._buffers:
            self._buffers[storage] = _Buffer(storage, is_made)
        buffer = self._buffers[storage]
        buffer.last_node = len(self._nodes)
        return _Slot(buffer, Window.of(tensor), tensor.shape, tensor.is_conj(), getattr(tensor, "fake_mode", None))


def _make_pool_handle() -> tuple[int, int]:
    return 0, next(_POOLS)


def replayed(function: F) -> F:
    """During stream capture, a call of the function is left to the replays."""

    @wraps(function)
    def call(*args: Any) -> None:
        if graphs.capturing is None:
            function(*args)
        else:
            graphs.capturing.add_node(lambda replay: function(*args))

    return cast(F, call)


def is_captured(tensors: Sequence[Tensor]) -> bool:
    """Whether communication of these tensors goes into a graph."""
    return graphs.capturing is not None and not (tensors and all(known_device(x) == CPU for x in tensors))


def capture_call(start: Callable[..., Any], args: Sequence[Any], origin: Origin) -> Work:
    """A handle whose wait is captured too. In a replay, `start` gives the real one."""
    graph, tensors = graphs.capturing, list_tensors(args[:1])
    assert graph is not None
    if thread.in_kernel:  # the operator that is being tried will call again in the replay
        return Work(lambda: None, tensors, lambda: 0)

    def finish(held: object = tensors) -> None:
        if graphs.capturing is graph:
            graph.add_node(lambda replay: replay.works.pop(key).wait(), origin=origin)

    key = object()
    graph.add_node(lambda replay, *given: replay.works.update({key: start(*given)}), args, origin=origin)
    return Work(finish, tensors, lambda: 0)


def capture_collective(call: Callable[..., Any], function: Any, args: Sequence[Any], origin: Origin) -> Any:
    """What c10d's operator returns: a handle, alone or after the tensors."""
    is_pair = len(function._schema.returns) == 2

    def start(*given: Any) -> Any:
        returned = call(*given)
        return torch.distributed.Work.unbox(returned[1] if is_pair else returned)

    handle = capture_call(start, args, origin).boxed()
    return (args[0], handle) if is_pair else handle


def _forbid(what: str) -> RuntimeError:
    return RuntimeError(f"{what} makes the host wait for the GPU, which is not permitted when a stream is capturing")


def _waits_for_gpu(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    aten, tags = torch.ops.aten, function.tags
    if function is aten._to_copy.default:
        return thread.asked == CPU and not kwargs.get("non_blocking")
    if function is aten.index.Tensor:
        return any(index.dtype == torch.bool for index in list_tensors(args[1]))
    if torch.Tag.data_dependent_output not in tags and torch.Tag.dynamic_output_shape not in tags:
        return False
    # Only the CPU's `one_hot` checks its indices on the host.
    in_one_hot = any(frame.f_locals.get("function") is torch.nn.functional.one_hot for frame in callers())
    return kwargs.get("output_size") is None and not in_one_hot


def capture_operator(function: Any, args: Sequence[Any], kwargs: dict[str, Any], origin: Origin) -> Any:
    """What the operator returns, with no elements yet. `NotImplemented` if it is the host's to run."""
    graph, operands = graphs.capturing, list_tensors((args, kwargs))
    assert graph is not None
    with torch._C.DisableTorchFunction():
        kwargs, on_gpu = dict(kwargs), any(known_device(x) not in (CPU, None) for x in operands)
        if _waits_for_gpu(function, args, kwargs):
            if on_gpu:
                raise _forbid(function.name())
            return NotImplemented
        device = choose_device(operands, kwargs)
        is_meta = kwargs.get("device") == torch.device("meta") or any(map(_is_meta, operands))
        if is_meta or (device in (None, CPU) and not on_gpu) or torch.Tag.inplace_view in function.tags:
            return NotImplemented
        if "copy" not in function._opname:  # a scalar on the host goes into the kernel's arguments
            args = [x.clone() if _is_host_scalar(x) else x for x in args]
            operands = list_tensors((args, kwargs))
        with _in_kernel():
            returned = function(*args, **kwargs) if function.is_view else _try_operator(function, args, kwargs)
        results = list_tensors(returned)
        mark_results(results, operands, device)
        given = {id(x.untyped_storage()) for x in operands}
        slots = [None if id(x.untyped_storage()) in given else graph.make_slot(x, is_made=True) for x in results]
        if "device" in kwargs and isinstance(device, torch.device):
            kwargs["device"] = device
        graph.add_node(partial(_run_operator, function, slots), args, kwargs, origin)
    return returned


def _is_meta(tensor: Tensor) -> bool:
    return bool(tensor.is_meta and not isinstance(tensor, FakeTensor))


def _is_host_scalar(argument: Any) -> bool:
    return isinstance(argument, Tensor) and not argument.ndim and known_device(argument) == CPU


def _run_operator(function: Any, slots: list[_Slot | None], replay: _Replay, /, *args: Any, **kwargs: Any) -> None:
    for slot, result in zip(slots, list_tensors(function(*args, **kwargs)), strict=True):
        if slot is not None:
            replay.write(slot, result)


@contextmanager
def _in_kernel() -> Iterator[None]:
    outer, thread.in_kernel = thread.in_kernel, True
    try:
        yield
    finally:
        thread.in_kernel = outer


def _try_operator(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Learns the layout of the results on zeros, since the CPU's may differ from the meta kernel's."""
    kwargs = {name: value for name, value in kwargs.items() if name != "generator"}
    with _disable_current_modes():
        state = torch.default_generator.get_state()
    try:
        return _run_on_zeros(function, args, kwargs, CPU)
    except (RuntimeError, IndexError):  # as from a division of integers
        return _run_on_zeros(function, args, kwargs, torch.device("meta"))
    finally:
        torch.default_generator.set_state(state)


def _run_on_zeros(function: Any, args: Sequence[Any], kwargs: dict[str, Any], device: torch.device) -> Any:
    """A result that aliases one of the zeros becomes an alias of its operand, whatever the schema says."""
    pairs: dict[int, tuple[Tensor, Tensor]] = {}

    def make_zeros(operand: Tensor) -> Tensor:
        window = Window.of(operand)
        flat = torch.zeros((window.stop - window.start) // window.dtype.itemsize, dtype=window.dtype, device=device)
        zeros = flat.as_strided(operand.shape, window.strides)
        pairs[id(zeros.untyped_storage())] = zeros, operand
        return zeros

    def place(result: Tensor) -> Tensor:
        zeros, operand = pairs.get(id(result.untyped_storage()), (None, None))
        if operand is None:
            return torch.zeros_like(result, device=CPU) if _is_meta(result) else result
        if result is zeros:
            return operand if operand.shape == result.shape else operand.resize_(result.shape)  # as `out=` may
        window = Window.of(result)
        window = window._replace(start=window.start + Window.of(operand).start)
        return _view_storage(operand.untyped_storage(), result, window)

    args, kwargs = tree_map_only(Tensor, make_zeros, (args, kwargs))
    return tree_map_only(Tensor, place, function(*args, **kwargs))


class _MemPool:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.id = _make_pool_handle()

    def use_count(self) -> int:
        return 1

    def snapshot(self, include_traces: bool = True) -> list[Any]:
        return []


def _list_elements(original: Any, tensor: Tensor) -> Any:
    """On the CPU, `tolist` passes no operator."""
    if graphs.capturing is not None and not thread.in_kernel and known_device(tensor) not in (CPU, None):
        raise _forbid("tolist")
    return original(tensor)


def take_over_graphs() -> None:
    """PyTorch's own `graph` and `make_graphed_callables` work with these."""
    replace(
        torch.cuda,
        CUDAGraph=Graph,
        graph_pool_handle=_make_pool_handle,
        is_current_stream_capturing=lambda: graphs.capturing is not None,
        MemPool=_MemPool,
        use_mem_pool=lambda pool, device=None: nullcontext(),
    )
    replace(torch.accelerator, Graph=Graph)
    replace(torch._C, False, _host_emptyCache=lambda: None)
    patch("tolist", Tensor)(_list_elements)
