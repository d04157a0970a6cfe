"""Moves tensors between simulated ranks, and counts the bytes that reach each."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from ircli.comm.matching import Message
from ircli.comm.posted import PostedOp
from ircli.comm.received_bytes import received_bytes
from ircli.formats.numpy_dtypes import numpy_dtype
from ircli.ir import Value
from ircli.ir.boxes import volume
from ircli.ir.dtypes import WIDTH
from ircli.ir.op_rules import types_of
from ircli.runtime.arrays import box_slices, storage_dtype
from ircli.runtime.backends import Backend, Tensor
from ircli.runtime.dispatch import choose_kernel, dtype_key, to_host
from ircli.support.errors import IrcliError


class TensorTransport:
    """`received` counts bytes by the declared dtypes, whatever the tensors are held in."""

    def __init__(self, backend: Backend, widen: bool) -> None:
        self.received: defaultdict[int, Fraction] = defaultdict(Fraction)
        self._backend = backend
        self._widen = widen

    def collective(self, posts: Sequence[PostedOp], operands: Sequence[list[Tensor]]) -> list[list[Tensor]]:
        backend, first = self._backend, posts[0].op
        for post in posts:
            self.received[post.rank] += received_bytes(post.op, post.rank) or 0
        try:
            kernel, borrowed = choose_kernel(first.kind, dtype_key(first, self._widen), backend)
            assert kernel is not None, "a collective has no decomposition"
            if not borrowed:
                return list(kernel(operands, **first.attrs))
            arrays = [to_host(backend, xs, types_of(op.operands), self._widen) for (_, op), xs in zip(posts, operands)]
            return [list(map(backend.upload, results)) for results in kernel(arrays, **first.attrs)]
        except IrcliError as error:
            raise error.at(first.location) from None

    def assemble(self, post: PostedOp, result: Value, messages: Sequence[Message[Tensor]]) -> Tensor:
        array = np.zeros(result.shape, numpy_dtype(storage_dtype(result.dtype, self._widen)))
        for sender, sent, _, source, target in messages:
            array[box_slices(target)] = self._backend.download(sent)[box_slices(source)]
            if sender != post.rank:
                self.received[post.rank] += volume(target) * WIDTH[result.dtype]
        return self._backend.upload(array)
