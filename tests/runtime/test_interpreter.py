import weakref

import numpy as np
import pytest
from spelling import ranks, whole

from ircli.ir import REGISTRY, OpDef
from ircli.runtime import kernel, kernel_table, kernels, run_program
from ircli.support.errors import InputError
from ircli.support.plugin_faults import PluginFault

X = np.array([1.0, -2.0, 3.0, 4.0], np.float32)


def listed(results):
    return {name: tensor.tolist() for name, tensor in results.items()}


@pytest.fixture
def custom(monkeypatch):
    """An op that is registered for one test."""
    kernel_table()
    monkeypatch.setattr(kernels, "_KERNELS", {key: dict(entry) for key, entry in kernels._KERNELS.items()})
    op = OpDef("custom", "x", "For a test.")
    op.types(lambda x: x)
    yield op
    del REGISTRY["custom"]


def test_vectors_are_packed_and_unpacked():
    program = whole("""
        input x : f32[4]
        v = split(x, sections=2)
        moved = reshard(v)
        a, b = unpack(moved)
        w = combine(b, a)
        y = concat(w, a)
        output y
    """)
    assert listed(run_program(program, {"x": X})) == {"y": [3, 4, 1, -2, 1, -2]}


@pytest.mark.parametrize(("condition", "expected"), [(True, [2, -4, 6, 8]), (False, [1, -2, 3, 4])])
def test_a_branch_reads_outer_values(condition, expected):
    program = whole("""
        input x : f32[4]; input c : bool[1]
        y = if(c) then {
          doubled = add(x, x)
          yield doubled
        } else {
          yield x
        }
        output y
    """)
    assert run_program(program, {"x": X, "c": np.array([condition])})["y"].tolist() == expected


LOOP = """
    input n : i64[]
    zero = full(shape=[], value=0, dtype=i64)
    empty = stack_new() : stack<i64[]>
    go = less(zero, n)
    last, filled = while(go, zero, empty) body(i, s) {
      j = add(i, 1)
      pushed = stack_push(s, j)
      again = less(j, n)
      yield again, j, pushed
    }
    rest, top = stack_pop(filled)
    bottom, second = stack_pop(rest)
    unused, same = stack_pop(filled)
    output top, second, same
"""


def test_a_loop_fills_a_stack_that_pops_leave_intact():
    assert listed(run_program(whole(LOOP), {"n": np.array(5)})) == {"top": 5, "second": 4, "same": 5}


def test_popping_an_empty_stack_is_a_located_error():
    with pytest.raises(InputError, match=r"whole.ir:12: stack_pop meets an empty stack"):
        run_program(whole(LOOP), {"n": np.array(0)})


def test_a_loop_has_a_limit():
    assert run_program(whole(LOOP), {"n": np.array(9)}, max_iterations=9)["top"] == 9
    with pytest.raises(InputError, match=r"whole.ir:6: the loop has not ended after 9 iterations"):
        run_program(whole(LOOP), {"n": np.array(10)}, max_iterations=9)


def test_a_write_rebinds_its_target_and_spares_the_callers_array():
    program = whole("input x : f32[4]; before = add(x, 1); w = assign_out_(before, x); y = add(x, 1); output before, y")
    given = X.copy()
    assert listed(run_program(program, {"x": given})) == {"before": [2, -1, 4, 5], "y": [3, 0, 5, 6]}
    assert np.array_equal(given, X)


def test_an_error_inside_a_composite_names_the_users_line():
    program = whole("input x : f32[4]; input label : i64[]; y = cross_entropy(x, label); output y")
    with pytest.raises(InputError, match=r"whole.ir:4: index 7 is outside a dimension of 4"):
        run_program(program, {"x": X, "label": np.array(7)})


def test_widen_reaches_casts_constants_and_initial_values():
    program = whole("""
        input x : f16[] init(0.1)
        c = full(shape=[], value=0.2, dtype=f32); s = add(x, c); h = cast(s, dtype=f16); y = multiply(h, 0.3)
        output y
    """)
    assert run_program(program, {}, widen=True)["y"] == (0.1 + 0.2) * 0.3
    assert run_program(program, {})["y"].dtype == np.float16


TIED = "param w : f32[4] aliases(head); input lr : f32[] init(0.5); new = multiply(w, lr); update w = new"


def test_tied_names_are_one_parameter():
    assert listed(run_program(whole(TIED), {"head": X})) == {"w": [0.5, -1, 1.5, 2], "head": [0.5, -1, 1.5, 2]}
    with pytest.raises(InputError, match="'w' and 'head' are one tensor"):
        run_program(whole(TIED), {"w": X, "head": -X})


def test_missing_inputs_are_listed_together():
    program = whole("input alpha : f32[4]; input beta : i32[]; input gamma : f32[4]; output alpha")
    with pytest.raises(InputError, match=r"(?s)alpha \(f32\[4\]\), beta \(i32\[\]\).*did you mean 'alfa'"):
        run_program(program, {"gamma": X, "alfa": X})


@pytest.mark.parametrize(
    ("dtype", "given", "outcome"),
    [
        ("f32", [1, 2], [1, 2]),
        ("i8", [1.0, -2.0], [1, -2]),
        ("bool", [1, 0], [True, False]),
        ("i32", [1.5, 2], "cannot hold 1.5"),
        ("u8", [1, -1], "cannot hold -1"),
        ("bool", [2, 0], "cannot hold 2"),
        ("f32", ["a", "b"], "needs f32"),
        ("f32", [1j, 2], "needs f32"),
        ("f32", [[1, 2]], r"needs the shape \[2\], but is given \[1, 2\]"),
    ],
)
def test_inputs_are_converted_only_without_loss(dtype, given, outcome):
    program = whole(f"input x : {dtype}[2]; output x")
    if isinstance(outcome, str):
        with pytest.raises(InputError, match=f"whole.ir:2: .*{outcome}"):
            run_program(program, {"x": np.array(given)})
    else:
        assert run_program(program, {"x": np.array(given)})["x"].tolist() == outcome


def test_a_rank_program_does_not_run_alone():
    with pytest.raises(InputError, match="the program of one rank"):
        run_program(ranks("input x : f32[4]; output x")[0], {"x": X})


def test_kernels_are_found_by_dtype(custom):
    kernel("custom", dtypes=["float32"])(lambda x: x + 1)
    assert ("custom", "numpy", "dense", ("f32",)) in kernel_table()
    assert run_program(whole("input x : f32[4]; y = custom(x); output y"), {"x": X})["y"].tolist() == [2, -1, 4, 5]
    with pytest.raises(InputError, match=r"whole.ir:3: custom has no numpy kernel for i32"):
        run_program(whole("input x : i32[4]; y = custom(x); output y"), {"x": X})


def test_a_kernel_goes_before_a_decomposition(custom):
    program = whole("input x : f32[4]; y = custom(x); output y")
    custom.decomposition(lambda x: -x)
    assert run_program(program, {"x": X})["y"].tolist() == (-X).tolist()
    kernel(custom)(np.abs)
    assert run_program(program, {"x": X})["y"].tolist() == abs(X).tolist()


def test_a_kernel_that_gives_another_shape_is_caught(custom):
    kernel(custom)(lambda x: x[:1])
    with pytest.raises(PluginFault, match=r"gave the shape \[1\] for a f32\[4\]"):
        run_program(whole("input x : f32[4]; y = custom(x); output y"), {"x": X})


def test_values_are_freed_after_their_last_use(custom):
    made, alive = [], []

    @kernel(custom)
    def _(x):
        alive.append(sum(reference() is not None for reference in made))
        made.append(weakref.ref(y := x + 1))
        return y

    chain = "; ".join(f"v{step + 1} = custom(v{step})" for step in range(5))
    run_program(whole(f"input v0 : f32[4]; {chain}; output v5"), {"v0": X})
    assert alive == [0, 1, 1, 1, 1]
