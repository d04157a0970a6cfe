"""What a collective moves: which part of which member's operand goes where, and how the parts are combined."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from ircli.ir.boxes import Shape
from ircli.support.errors import IllFormed

T = TypeVar("T")
Group = tuple[int, ...]


class Domain(Protocol[T]):
    """What travels: arrays in the simulator, facts in the proof, value numbers in the `comm` check."""

    def split(self, x: T, axis: int, group: Group, sizes: Shape | None) -> Sequence[T]:
        """One shard for each member."""

    def concat(self, parts: Sequence[T], axis: int) -> T: ...

    def reduce(self, parts: Sequence[T], reduction: str) -> T: ...

    def zeros_like(self, x: T) -> T: ...


class Movement(NamedTuple):
    """How each result of a collective comes from the members' operands at the same position.

    - `senders(rank, group, **attrs)` lists the members that `rank` receives from. Without it, they are the group.
      A member with no senders gets zeros, of the type that it would get from the whole group.
    - `split` names an axis attribute. Each sender splits its operand along it, and sends member i the i-th shard.
    - `concat` names an axis attribute. A member concatenates along it what arrives, in the order of its senders.
    - `reduces`: a member reduces what arrives, by the attribute `reduce`, or else to the sum.
    - `is_ring`: libraries run it as a ring, which uses the network adapter of every member in a node.

    Shards are equal, unless the attribute `sizes` lists them.
    """

    senders: Callable[..., Sequence[int]] | None = None
    split: str | None = None
    concat: str | None = None
    reduces: bool = False
    is_ring: bool = False

    def senders_to(self, rank: int, attrs: Mapping[str, Any]) -> Group:
        group: Group = attrs["group"]
        return group if self.senders is None else tuple(self.senders(rank=rank, **attrs))

    def reads_operands(self, rank: int, attrs: Mapping[str, Any]) -> bool:
        """If not, the rank's operands only give the type."""
        return any(rank in self.senders_to(member, attrs) for member in attrs["group"])

    def deliver(self, operands: Sequence[T], attrs: Mapping[str, Any], domain: Domain[T]) -> list[T]:
        """Each member's result, from each member's operand. Both are in group order."""
        group = attrs["group"]
        operand_of = dict(zip(group, operands))
        shards: dict[int, Sequence[T]] = {}

        def take_part(sender: int, receiver: int) -> T:
            if self.split is None:
                return operand_of[sender]
            if sender not in shards:
                shards[sender] = domain.split(operand_of[sender], attrs[self.split], group, attrs.get("sizes"))
            return shards[sender][receiver]

        def combine(senders: Group, receiver: int) -> T:
            parts = [take_part(sender, receiver) for sender in senders]
            if self.concat:
                return domain.concat(parts, attrs[self.concat])
            return domain.reduce(parts, attrs.get("reduce", "sum")) if self.reduces else parts[0]

        if self.senders is None and self.split is None:
            return [combine(group, 0)] * len(group)
        results = []
        for index, member in enumerate(group):
            if senders := self.senders_to(member, attrs):
                results.append(combine(senders, index))
            else:
                results.append(domain.zeros_like(combine(group if self.concat else (member,), index)))
        return results


def shard_sizes(size: int, group: Group, sizes: Shape | None) -> Shape:
    """Each member's part of a dimension: equal ones, unless `sizes` lists them."""
    if sizes is None and size % len(group):
        hint = "list each member's shard in `sizes`"
        raise IllFormed(f"{size} elements do not make {len(group)} equal shards", hint=hint)
    if sizes is not None and (len(sizes) != len(group) or sum(sizes) != size):
        raise IllFormed(f"sizes {list(sizes)} must give {len(group)} shards of {size} elements")
    return (size // len(group),) * len(group) if sizes is None else sizes
