"""Observes the values that operators make: where data comes in, and a fingerprint of all that follows from it."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ircli.capture.locations import find_user_line, list_user_lines
from ircli.capture.observations import DrawKey, Fingerprint, Frames, Leaf, Observation
from ircli.capture.pytorch.observing.snapshots import Snapshots, has_elements, to_array
from ircli.capture.pytorch.tensors import Window, has_storage
from ircli.capture.pytorch.widening import unwatched
from ircli.ir import Sym


@cache
def _direction(size: int) -> Any:
    return np.random.default_rng(size).uniform(0.5, 1.5, size)


class Values:
    def __init__(self, observation: Observation, snapshots: Snapshots) -> None:
        self._observation, self._snapshots = observation, snapshots
        self._draws: Counter[object] = Counter()
        # From each of these autograd nodes on, the forward pass was at those lines.
        self._first_nodes: list[int] = [-1]
        self._node_frames: list[Frames] = [()]

    def note_data(self, data: Sym, storage: Any, window: Window) -> None:
        with unwatched():
            if storage.device.type == "cpu" and window.stop <= storage.nbytes():
                snapshot = self._snapshots.take_data(window.on(storage), data.value.name)
                self._observation.leaves[snapshot.value] = Leaf(snapshot, find_user_line())

    def count_draw(self) -> DrawKey:
        line = find_user_line()
        self._draws[line] += 1
        return line, self._draws[line] - 1

    def note_draw(self, key: DrawKey, tensors: Iterable[Tensor]) -> None:
        """Of a parameter's first values the digest is enough."""
        for tensor in tensors:
            value = self._snapshots.name_value(tensor)
            snapshot = self._snapshots.take_data(tensor, value, keeps=not tensor.requires_grad)
            self._observation.leaves[value] = Leaf(snapshot, key[0], key)

    def note_host_read(self, tensor: Tensor) -> None:
        self._observation.read_by_host.setdefault(self._snapshots.name_value(tensor), find_user_line())

    def find_frames(self) -> Frames:
        """Those of the operator that is running or, in the backward pass, of its forward operator."""
        node, next_node = torch._C._current_autograd_node(), torch._C._autograd._get_sequence_nr()
        if node is not None and not torch.is_grad_enabled() and node._sequence_nr() < next_node:
            return self._node_frames[bisect_right(self._first_nodes, node._sequence_nr()) - 1]
        frames = list_user_lines()
        if next_node - 1 > self._first_nodes[-1]:
            self._first_nodes.append(next_node - 1)
            self._node_frames.append(frames)
        return frames

    def take_fingerprints(self, tensors: Iterable[Tensor], frames: Frames) -> None:
        known = self._observation.fingerprints
        for tensor in tensors:
            if (
                has_storage(tensor)
                and has_elements(tensor)
                and (value := self._snapshots.name_value(tensor)) not in known
            ):
                array = np.atleast_1d(to_array(tensor)).astype(np.float64, copy=False)
                array = np.where(np.abs(array) < 1e8, array, 0)  # without the fills of masks
                is_filled = array.size > 1 and (array == array.flat[0]).all()  # which tells nothing of its operands
                squares = 0.0 if is_filled else float(np.vdot(array, array))
                known[value] = Fingerprint(squares, float((array @ _direction(array.shape[-1])).sum()), frames)
