import random
from pathlib import Path

import pytest
import yaml
from formats.format_helpers import assert_round_trips

import ircli
from ircli.formats import parse_program, write
from ircli.formats.native.text import Printer
from ircli.ir import (
    PHASES,
    Block,
    Builder,
    Input,
    Layout,
    Literal,
    Mesh,
    Origin,
    Output,
    Program,
    Shard,
    TensorType,
    Term,
    Transfer,
    check_program,
    lookup,
)
from ircli.support.documents.yaml import load_yaml
from ircli.support.errors import InternalError, Location

HERE = Path(__file__).parent
NAMES = [
    *["y", "n", "on", "no", "null", "true", "True", "inf", "nan", "~", "<<", "-", "?", "%", "%1", "*a", "&a", "!a"],
    *["1", "1e5", "0x1f", "1_000", "12:30", "a.b", "a-b", "a/b", "_", "é", "名", "😀", "in", "of", "piece", "name"],
    *["input", "output", "param", "yield", "program", "vec", "whole", "open", "needs", "from"],
    *["", " ", "a b", "a: b", "a, b", "#a", "a #b", '"', "'", "\\", "\\n", "a\nb", "\t", "\r", "\0", "\x7f", "\x85"],
    *["\u2028", "\ufeff", "\xa0", "{", "}", "(", "a|b", "a = f(b)", "[1]", "---", "f.py:3", "long" * 300],
]


@pytest.mark.parametrize("file", ["whole.ir", "rank.ir"])
def test_every_field_round_trips(file):
    program = ircli.load(HERE / file)
    check_program(program)
    assert_round_trips(program)


@pytest.mark.parametrize(
    "body",
    [
        "mesh(tp=2) {\n plan shard = {LONG: [tp]}\n input LONG : f32[4]\n output LONG\n}",
        "rank(0) world(1) {\n group LONG = [0]\n}",
        'rank(0) world(2) {\n stands_for "a LONG" = {size: 2, step: 1}\n}',
    ],
)
def test_long_keys_round_trip(body):
    assert_round_trips(parse_program(f"program p {body}".replace("LONG", "k" * 2000)))


@pytest.mark.parametrize("file", ["whole.ir", "rank.ir"])
def test_the_printer_writes_what_was_read(file):
    text = (HERE / file).read_text()
    without_origins = "".join(line.partition("  |")[0] + "\n" for line in text.splitlines())
    assert write(parse_program(text), origins=False) == without_origins


def test_the_fields_of_a_whole_program():
    program = ircli.load(HERE / "whole.ir")
    mesh, other = Mesh.of({"pp": 2, "dp": 2, "tp": 4}), Mesh.of({"x": 2}, [5, 3], "m1")
    x, w, lr0, on, lr1, _ = program.inputs
    assert (x.dims, x.value.shape) == (("batch", None), (8, 16))
    assert x.value.layout is Layout.parse(mesh.slice({"pp": 0}), [["dp", "tp:(1)2"], "tp:(2)2"])
    assert (w.param, w.aliases, w.value.layout) == (True, ("tied", "also tied"), Layout.parse(mesh, ["?", "tp"]))
    assert (on.stop_gradient, repr(on.init), on.value.layout) == (True, "-0.0", Layout.parse(mesh, None, {"tp": "sum"}))
    assert (lr0.name, lr1.name, lr1.value.layout) == ("lr", "lr", Layout(other.slice({"x": 1})))
    matmul, reshape = program.ops[:2]
    assert matmul.needs == (Layout.parse(mesh, ["dp", "tp"]), None)
    assert reshape.origin == Origin(
        Location("my model.py"), "layers.1", "recompute", 'a "reason"\n', Location(str(HERE / "whole.ir"), 15)
    )
    assert [repr(op.attrs["value"]) for op in program.ops if op.kind.name == "full"] == ["0.0", "-0.0"]
    assert [(output.name, output.value.name, output.update) for output in program.outputs] == [
        ("loss", "loss", False),
        ("w", "h2", True),
        ("y", "h", False),
        ("number", "k", False),
    ]


def test_the_fields_of_a_rank_program():
    program = ircli.load(HERE / "rank.ir")
    assert (program.rank, program.world, program.mesh.grid) == (1, 4, (0, 1, 3, 2))
    assert program.inputs[0].shard == Shard((8, 16), ((4, 8), (0, 16)), (Term("sum", 1, 2),))
    assert program.ops[1].attrs == {
        "group": (0, 1, 3, 2),
        "reduce": "max",
        "comm": 7,
        "use_calc_stream": None,
        "backend": None,
    }
    assert program.ops[3].attrs["sends"] == (Transfer(3, ((0, 4), (8, 16))),)


def test_rank_programs_in_yaml_are_the_documented_mappings():
    document = yaml.safe_load(write(ircli.load(HERE / "rank.ir"), "yaml", origins=False))
    assert document["groups"] == {"tp": [0, 1], "dp*tp": [0, 1, 3, 2]}
    single, several, gather, exchange, send = document["ops"][:5]
    attrs = {"group": "tp", "reduce": "sum"}
    assert single == {"out": "s", "op": "all_reduce", "in": ["x"], "attrs": attrs, "shape": [4, 16], "dtype": "f32"}
    assert (several["out"], several["shape"], several["dtype"]) == (["a", "b"], [[4, 16], []], ["f32", "f32"])
    assert gather["attrs"] == {"group": [3, 1], "axis": 0}
    assert exchange["attrs"]["recvs"] == [{"peer": 0, "box": [[0, 2]]}]
    assert send == {"op": "send", "in": ["g"], "attrs": {"peer": 2}}


@pytest.mark.parametrize("file", ["whole.ir", "rank.ir"])
def test_another_yaml_library_can_load_and_dump_a_program(file):
    program = ircli.load(HERE / file)
    dumped = yaml.safe_dump(yaml.safe_load(write(program, "yaml")), sort_keys=False)
    assert write(parse_program(dumped)) == write(program)


def random_program(rng):
    mesh = Mesh.of({"pp": 2, "y": 2, "été": 4})
    meshes = [mesh, mesh.slice({"pp": 1}), Mesh.of({"on": 2, "inf": 1}, [7, 2], "no")]
    builder = Builder()

    def layout():
        chosen = rng.choice(meshes)
        axes = [part for axis in chosen.axes for part in (axis.split(2) if axis.size == 4 else [axis])]
        rng.shuffle(axes)
        dims = tuple(rng.choice([None, (), tuple(axes.pop() for _ in axes[: rng.randrange(3)])]) for _ in range(2))
        partial = tuple((axis, "max") for axis in axes[: rng.randrange(2)])
        return rng.choice([None, Layout(chosen, rng.choice([dims, dims, None]), partial)])

    def name():
        return builder.names.fresh(rng.choice(NAMES))

    def type_():
        return TensorType((4, 6), "f32", layout())

    def location():
        return Location(rng.choice(NAMES), rng.randrange(3))

    def grow(values, depth):
        for _ in range(rng.randrange(4)):
            regions = ()
            choice = rng.choice(["add", "reshard", "if"][: 2 + (depth < 2)])
            if choice == "if":
                operands, regions = [Literal(True)], tuple(block(values, depth + 1) for _ in range(2))
            elif choice == "add":
                number = rng.choice([1, -0.0, 1e-9, 1e22, float("nan"), -float("inf"), True, rng.random(), -(2**63)])
                operands = [rng.choice(values), Literal(number)]
            else:
                operands = rng.choices(values, k=rng.randrange(1, 4))
            count = len(operands) if choice == "reshard" else 1
            needs = tuple(layout() for _ in operands) if choice == "reshard" and rng.random() < 0.5 else None
            builder.origin = Origin(location(), rng.choice(NAMES), rng.choice(PHASES), rng.choice(NAMES))
            types, names = [type_() for _ in range(count)], [name() for _ in range(count)]
            values += builder.emit(lookup(choice), operands, types=types, names=names, regions=regions, needs=needs)
        return values

    def block(values, depth):
        with builder.region() as ops:
            visible = grow(list(values), depth)
        return Block(tuple(ops), (visible[-1],))

    inputs = [
        Input(name(), builder.value(type_(), name()), rng.random() < 0.5, aliases=(name(),), location=location())
        for _ in range(rng.randrange(1, 5))
    ]
    values = grow([entry.value for entry in inputs], 0)
    outputs = [Output(name(), rng.choice(values), layout(), location=location()) for _ in range(rng.randrange(3))]
    outputs += [Output(entry.name, values[-1], update=True, location=location()) for entry in inputs[:2]]
    rng.shuffle(outputs)
    return Program(rng.choice(NAMES), tuple(inputs), tuple(builder.ops), tuple(outputs), mesh)


@pytest.mark.parametrize("seeds", [range(start, start + 40) for start in (0, 40, 80)])
def test_random_programs_round_trip(seeds):
    for seed in seeds:
        program = random_program(random.Random(seed))
        check_program(program)
        assert_round_trips(program)
        written = write(program, "yaml")
        assert repr(yaml.load(written, yaml.CSafeLoader)) == repr(load_yaml(written, "f")), "1.1 and 1.2 differ"


def test_two_meshes_of_one_name_are_not_written_as_one():
    program = parse_program("program p mesh(dp=2) {\n input x : f32[4@dp]\n}")
    for form in ("text", "yaml"):
        with pytest.raises(InternalError, match="name of its own"):
            write(program.replace(mesh=Mesh.of({"dp": 4})), form)


def test_single_ops_print_for_reports():
    program = ircli.load(HERE / "whole.ir")
    branch = program.ops[-3]
    assert (
        Printer(program).line(program.ops[0]) == "h = matmul(x, w) : f32[8@dp, 16] partial(tp=sum) needs([dp, tp], _)"
    )
    assert Printer(program, origins=True).line(program.ops[0]).endswith("  | from model.py:12 in layers.0")
    assert Printer(program).line(branch) == 'if("true") then {...} else {...}'
    assert (
        "\n".join(Printer(program).lines(branch))
        == 'if("true") then {\n  assign_out = assign_out_(big, zero)\n} else {\n}'
    )
