"""What a rank of a partitioned HLO module without loops receives and computes, counted as `ircli report` counts.

XLA's passes for GPUs are given the benefit of the doubt: repeated and dead ops are free, an all-reduce that is only
sliced is a reduce-scatter, and all-reduces that are only added together are one.
"""

import re
from collections import Counter, defaultdict
from math import prod
from typing import NamedTuple

LINE = re.compile(r"\s*(?:ROOT )?(%\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)")
BYTES = {"pred": 1, "s8": 1, "u8": 1, "s32": 4, "u32": 4, "f32": 4, "s64": 8}
KEEPS_TERMS = {"add", "reshape", "transpose", "copy", "negate"}


class Op(NamedTuple):
    type: str
    kind: str
    operands: tuple
    attrs: str

    @property
    def shape(self):
        return numbers(re.search(r"\[(.*?)\]", self.type)[1])

    @property
    def nbytes(self):
        return sum(BYTES[dtype] * prod(numbers(sizes)) for dtype, sizes in re.findall(r"(\w+)\[(.*?)\]", self.type))

    @property
    def group(self):
        return re.search(r"replica_groups=(mesh\[.*?\}|\S+)", self.attrs)[1].rstrip(",")

    @property
    def members(self):
        if self.group.startswith("mesh"):
            sizes = dict(re.findall(r"'(\w+)'=(\d+)", self.group))
            axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", self.group.rpartition("{")[2])
            return prod(int(part or sizes[axis]) for axis, part in axes)
        return numbers(self.group)[1] if self.group.startswith("[") else len(numbers(self.group.partition("}")[0]))


def numbers(text):
    return [int(each) for each in re.findall(r"\d+", text)]


def read_ops(hlo):
    """The live ops of the entry computation, each once."""
    first, ops = {}, {}
    for line in hlo.partition("\nENTRY")[2].partition("\n}")[0].splitlines()[1:]:
        name, type_, kind, inside, attrs = LINE.match(line).groups()
        attrs = re.sub(r", (channel_id=\d+|metadata=.*)|\.\d*\.?clone\S*", "", attrs)
        operands = tuple(ops[each][0] for each in re.findall(r"%[\w.-]+", inside))
        op = Op(type_, kind, operands, attrs if operands else inside + attrs)
        ops[name] = first.setdefault(op, name), op
    live = {ops[name][0]}
    for op, name in reversed(first.items()):
        live.update(op.operands if name in live else ())
    return {name: op for op, name in first.items() if name in live}


def count_costs(hlo):
    ops, users = read_ops(hlo), defaultdict(list)
    for name, op in ops.items():
        for operand in op.operands:
            users[operand].append(name)
    everyone, by_rank, flops, sums, listed = 0.0, Counter(), 0, set(), []
    for name, op in ops.items():
        if op.kind == "dot":
            contracted = numbers(re.search(r"lhs_contracting_dims=\{(.*?)\}", op.attrs)[1])
            flops += 2 * prod(op.shape) * prod(ops[op.operands[0]].shape[dim] for dim in contracted)
        elif op.kind == "convolution":
            kernel, labels = ops[op.operands[1]].shape, re.search(r"dim_labels=\w+_(\w+)->", op.attrs)[1]
            flops += 2 * prod(op.shape) * prod(kernel) // kernel[labels.index("o")]
        elif op.kind == "collective-permute":
            pairs = numbers(re.search(r"source_target_pairs=(\S+)", op.attrs)[1])
            by_rank.update({to: op.nbytes for source, to in zip(pairs[::2], pairs[1::2]) if source != to})
            listed.append(f"{op.kind} {op.type}")
        elif op.kind in ("all-gather", "all-to-all", "all-reduce", "reduce-scatter"):
            n, nbytes = op.members, op.nbytes
            received = (n - 1) * nbytes if op.kind == "reduce-scatter" else (n - 1) / n * nbytes
            if op.kind == "all-reduce":
                end = name
                while len(users[end]) == 1 and ops[users[end][0]].kind in KEEPS_TERMS:
                    end = users[end][0]
                if (end, op.group) in sums:
                    continue
                sums.add((end, op.group))
                readers = [ops[user] for user in users[end]]
                is_sliced = len(readers) == 1 and readers[0].kind == "dynamic-slice"
                received *= 1 if is_sliced and readers[0].nbytes * n <= nbytes else 2
            everyone += received
            listed.append(f"{op.kind} {op.type} over {n}: {received:g}")
    return {"recv_bytes": everyone + max(by_rank.values(), default=0), "matmul_flops": flops, "collectives": listed}
