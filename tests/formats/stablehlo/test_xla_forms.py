"""The places where XLA's modules state layouts, and the forms that modules take on their way through HLO."""

import numpy as np
import pytest
from formats.stablehlo.jax_fixtures import Fixture
from formats.stablehlo.mlir import MESH, module, read

import ircli
from ircli.support.errors import InputError

T, S, I = "tensor<4x8xf32>", "tensor<f32>", "tensor<i32>"  # noqa: E741
X = np.arange(32, dtype="f4").reshape(4, 8) / 9
TILED = "{devices=[2,4]<=[8]}"
GSPMD = f'mhlo.sharding = "{TILED}"'
REPLICATED = '{mhlo.sharding = "{replicated}"}'
NAMED = r"<@mesh, [{\22dp\22}, {\22tp\22}]>"
PER_VALUE = f"#sdy.sharding_per_value<[{NAMED}]>"
MESHES = r'xla.sdy.meshes = "{mesh = #sdy.mesh<[\22dp\22=2, \22tp\22=4]>, one = #sdy.mesh<[], device_ids=[5]>}"'


def frontend(sharding):
    return f'mhlo.frontend_attributes = {{xla.sdy.sharding = "{sharding}"}}'


def with_attrs(text, attrs=f"mhlo.frontend_attributes = {{{MESHES}}}"):
    return text.replace("@m {", f"@m attributes {{{attrs}}} {{", 1)


def call(target, attrs):
    return f"%0 = stablehlo.custom_call @{target}(%arg0) {{{attrs}}} : ({T}) -> {T}"


def run_both(program):
    """The results on one device, which the ranks must give too."""
    outputs = ircli.run(program, {"arg0": X})
    for name, got in ircli.run(ircli.partition(program), {"arg0": X}).items():
        np.testing.assert_allclose(got, outputs[name], rtol=1e-6)
    return list(outputs.values())


@pytest.mark.parametrize(
    ("op", "layout"),
    [
        (call("Sharding", GSPMD), "[dp, tp]"),
        (call("Sharding", 'backend_config = "unspecified_dims=[1]", mhlo.sharding = "{replicated}"'), "[-, ?]"),
        (call("Sharding", 'backend_config = "unspecified_dims=[0,1]", mhlo.sharding = "{replicated}"'), "None"),
        (call("Sharding", frontend(PER_VALUE) + ', mhlo.sharding = "{replicated}"'), "[dp, tp]"),
        (call("Sharding", frontend(PER_VALUE.replace(r"\22", r"\\\22"))), "[dp, tp]"),
        (call("Sharding", frontend("#sdy.sharding_per_value<[<@one, []>]>")), "open at(dp=1, tp=1)"),
        (call("Sharding", 'mhlo.sharding = "{maximal device=5}"'), "[-, -] at(dp=1, tp=1)"),
        (call("xla.sdy.PropagationBarrier", 'mhlo.frontend_attributes = {xla.sdy.allowed_direction = "1"}'), "None"),
        (f"%0 = mhlo.copy %arg0 {{{GSPMD}}} : {T}", "[dp, tp]"),
        (f"%0 = stablehlo.abs %arg0 {{{frontend(PER_VALUE)}}} : {T}", "[dp, tp]"),
        (
            f'%1, %0 = stablehlo.optimization_barrier {{mhlo.sharding = "{{{{replicated}}, {TILED}}}"}} %arg0, %arg0'
            f" : {T}, {T}",
            "[dp, tp]",
        ),
        (
            f'%0 = sdy.named_computation<"f">(%arg0) in_shardings=[<@mesh, [{{"tp"}}, {{}}]>] (%x: {T}) {{\n'
            f"sdy.return %x : {T}\n}} : ({T}) -> {T}",
            "[tp, -]",
        ),
    ],
)
def test_a_sharding_on_an_op(op, layout):
    group = f"%g = stablehlo.custom_call @xla.sdy.ShardingGroup(%0) : ({T}) -> tuple<>"
    program = read(with_attrs(module(f"{op}\n{group}\nreturn %0 : {T}")))
    assert str(program.outputs[0].value.layout) == layout
    assert (run_both(program)[0] == X).all()


@pytest.mark.parametrize("ports", [(f"{T} {{{GSPMD}}}", T), (T, f"{T} {{{frontend(f'#sdy.sharding{NAMED}')}}}")])
def test_a_sharding_on_the_port_of_a_private_function(ports):
    private = f"func.func private @f(%x: {ports[0]}) -> ({ports[1]}) {{\nreturn %x : {T}\n}}"
    program = read(with_attrs(module(f"%0 = call @f(%arg0) : ({T}) -> {T}\nreturn %0 : {T}", meshes=private)))
    assert str(program.outputs[0].value.layout) == "[dp, tp]"


@pytest.mark.parametrize(
    "attrs",
    [
        f'mhlo.spmd_parameters_shardings = ["{TILED}"], mhlo.spmd_output_sharding = "{{{TILED}}}"',
        f'mhlo.frontend_attributes = {{xla.sdy.tuple_args_shardings = "{PER_VALUE}", '
        f'xla.sdy.tuple_results_shardings = "{PER_VALUE}"}}',
    ],
)
def test_shardings_of_main_that_stand_on_the_module(attrs):
    program = read(with_attrs(module(f"return %arg0 : {T}", meshes=MESH), attrs))
    assert (str(program.inputs[0].value.layout), str(program.outputs[0].layout)) == ("[dp, tp]", "[dp, tp]")


def test_shardys_result_sharding_comes_before_the_ports():
    body = f"{call('xla.sdy.FuncResultSharding', frontend(PER_VALUE))}\nreturn %0 : {T}"
    assert str(read(with_attrs(module(body, results=f"{T} {REPLICATED}"))).outputs[0].layout) == "[dp, tp]"


def test_replicated_scalars_hide_neither_reducers_nor_known_numbers():
    body = f"""%zero = stablehlo.constant {REPLICATED} dense<0.0> : {S}
    %0 = stablehlo.reduce(%arg0 init: %zero) across dimensions = [0, 1] : ({T}, {S}) -> {S}
     reducer(%a: {S}, %b: {S}) {{
      %1 = stablehlo.add %a, %b {REPLICATED} : {S}
      %2 = stablehlo.custom_call @Sharding(%1) {REPLICATED} : ({S}) -> {S}
      stablehlo.return %2 : {S}
    }}
    return %0 : {S}"""
    assert [op.kind.name for op in read(module(body, results=S, meshes=MESH)).ops] == ["sum"]


def test_tuples_are_taken_apart():
    pair, nested = f"tuple<{I}, {T}>", f"tuple<tuple<{I}, {T}>, {T}>"
    body = f"""%x = stablehlo.get_tuple_element %arg0[0] : (tuple<{T}>) -> {T}
    %c = stablehlo.constant dense<0> : {I}
    %first = stablehlo.tuple %c, %x : {pair}
    %last = stablehlo.while(%t = %first) : {pair}
    cond {{
      %i = stablehlo.get_tuple_element %t[0] : ({pair}) -> {I}
      %n = stablehlo.constant dense<3> : {I}
      %p = stablehlo.compare LT, %i, %n : ({I}, {I}) -> tensor<i1>
      stablehlo.return %p : tensor<i1>
    }} do {{
      %i = stablehlo.get_tuple_element %t[0] : ({pair}) -> {I}
      %y = "stablehlo.get_tuple_element"(%t) {{index = 1 : i32}} : ({pair}) -> {T}
      %one = stablehlo.constant dense<1> : {I}
      %j = stablehlo.add %i, %one : {I}
      %z = stablehlo.add %y, %y : {T}
      %next = "stablehlo.tuple"(%j, %z) : ({I}, {T}) -> {pair}
      stablehlo.return %next : {pair}
    }}
    %all = stablehlo.tuple %last, %x : {nested}
    return %all : {nested}"""
    results = f'{nested} {{mhlo.sharding = "{{{{replicated}}, {TILED}, {{replicated}}}}"}}'
    program = read(module(body, f'%arg0: tuple<{T}> {{mhlo.sharding = "{{{TILED}}}"}}', results))
    assert [str(output.layout) for output in program.outputs] == ["[]", "[axis0, axis1]", "[-, -]"]
    for got, expected in zip(run_both(program), (3, 8 * X, X), strict=True):
        np.testing.assert_array_equal(got, expected)
    with pytest.raises(InputError, match=r"m\.mlir:4: .* no tuple with an element 1"):
        read(module(body.replace("%arg0[0]", "%arg0[1]"), f"%arg0: tuple<{T}>", nested))


def test_mhlo():
    square, top = "tensor<4x4xf32>", "tensor<4x2xf32>"
    numbers = "#mhlo.dot<lhs_contracting_dimensions = [1], rhs_contracting_dimensions = [1]>"
    body = f"""%0 = mhlo.asinh %arg0 : {T}
    %1 = "mhlo.dot_general"(%0, %arg0) {{dot_dimension_numbers = {numbers}}} : ({T}, {T}) -> {square}
    %values, %indices = mhlo.topk(%1, k = 2) : {square} -> ({top}, tensor<4x2xi32>)
    %c = mhlo.constant dense<0.0> : {S}
    %2 = mhlo.reduce(%values init: %c) applies mhlo.add across dimensions = [0, 1] : ({top}, {S}) -> {S}
    return %2 : {S}"""
    (got,) = run_both(read(module(body, results=S)))
    np.testing.assert_allclose(got, np.sort(np.arcsinh(X) @ X.T)[:, -2:].sum(), rtol=1e-5)
    with pytest.raises(InputError, match=r"mhlo\.topk of the smallest elements"):
        read(module(body.replace("k = 2", "k = 2, largest = false"), results=S))


def test_the_data_of_a_resource_follows_the_module():
    text = module("%0 = stablehlo.constant dense_resource<w.1> : tensor<2xf32>\nreturn %0 : tensor<2xf32>")
    data = np.array([1.5, -2], "<f4").tobytes().hex()
    trailer = f'{{-#\n  dialect_resources: {{\n    builtin: {{\n      w.1: "0x04000000{data}"\n    }}\n  }}\n#-}}\n'
    assert run_both(read(text.replace(f"-> ({T})", "-> tensor<2xf32>") + trailer))[0].tolist() == [1.5, -2]


@pytest.mark.parametrize("prefix", ["", "[rank 0] "])
def test_the_locations_of_pytorch_xla_name_the_users_file(prefix):
    text = Fixture("torch_xla_mlp_step").texts["printed"]
    assert "\n at #loc" in text
    program = read("".join(prefix + line for line in text.splitlines(keepends=True)))
    assert "make_torch_xla_fixtures.py" in {op.origin.location.file for op in program.ops}
    assert not any(op.origin.location.file.startswith("torch") for op in program.ops)


@pytest.mark.parametrize(
    ("name", "flag", "foreign"),
    [
        ("jit_f", "jax_use_shardy_partitioner", "mark_sharding"),
        ("SyncTensorsGraph.7", "mark_sharding", "jax"),
    ],
)
@pytest.mark.parametrize("target", ["SPMDFullToShardShape", "xla.sdy.GlobalToLocalShape"])
def test_manual_regions_are_unsupported_with_the_flag_of_their_framework(name, flag, foreign, target):
    manual = 'mhlo.sharding = "{devices=[1,1,2,4]<=[8] last_tile_dims={manual, replicated}}"'
    body = f"""{call(target, manual)}
    %1 = stablehlo.abs %0 {{{manual}}} : {T}
    %2 = stablehlo.abs %1 {{mhlo.sharding = "{{manual}}"}} : {T}
    return %2 : {T}"""
    with pytest.raises(InputError) as raised:
        read(module(body).replace("@m ", f"@{name} ", 1))
    assert [line.partition(" (")[0] for line in raised.value.message.split("\n")] == [
        "cannot read 2 kinds of op: they are unsupported",
        f"  @{target}: once, at m.mlir:4",
        "  a sharding that is manual: 2 times, first at m.mlir:5",
    ]
    assert raised.value.message.count(flag) == 2 and foreign not in str(raised.value)
