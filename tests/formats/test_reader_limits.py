"""A short file that asks for too much is refused at once, in a process with little memory."""

import json
import resource
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from formats.stablehlo.mlir import module, read
from fuzzing_seeds import PADDLE, PYTORCH
from helpers import ENVIRONMENT
from mutations import unzipped, zipped

import ircli

MEMORY, CPU_SECONDS = 2_000_000 << 10, 30
T = "tensor<4x8xf32>"
HUGE = 10**12


def text(*lines, heading=""):
    return "\n".join([f"program p {heading} {{", *lines, "}"])


def doubling_calls(depth):
    calls = (f"%0 = call @f{n + 1}(%arg0) : ({T}) -> {T}\n%1 = call @f{n + 1}(%0) : ({T}) -> {T}" for n in range(depth))
    bodies = [*calls, f"%1 = stablehlo.tanh %arg0 : {T}"]
    functions = (f"func.func @f{n}(%arg0: {T}) -> {T} {{\n{b}\nreturn %1 : {T}\n}}" for n, b in enumerate(bodies))
    return module(f"%0 = call @f0(%arg0) : ({T}) -> {T}\nreturn %0 : {T}", meshes="\n".join(functions))


def nested_ifs(depth):
    body = f"stablehlo.return %arg0 : {T}"
    for n in range(depth):
        regions = f"{{\n{body}\n}}, {{\nstablehlo.return %arg0 : {T}\n}}"
        body = f'%{n} = "stablehlo.if"(%c) ({regions}) : (tensor<i1>) -> {T}\nstablehlo.return %{n} : {T}'
    return module(body, f"%arg0: {T}, %c: tensor<i1>")


def many_calls(count):
    body = [f"v{n + 1} = exp(v{n})" for n in range(count)]
    lines = ["function(name=f) body(v0 : f32[]) {", *body, "}", *["call(x, function=f)"] * count]
    return text("input x : f32[]", *lines, heading="rank(0) world(1)")


def export(name, old, new):
    members = unzipped((PYTORCH / name).read_bytes())
    assert any(old in content for content in members.values())
    return zipped({member: content.replace(old, new) for member, content in members.items()})


def claiming(size, members, name):
    """An archive whose directory says that a member unpacks to `size` bytes."""
    data = bytearray(zipped(members, zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", data, data.rindex(name.encode()) - 22, size)
    return bytes(data)


def array_header(count):
    header = f"{{'descr': '<f4', 'fortran_order': False, 'shape': ({count},), }}".ljust(117) + "\n"
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header.encode()


def repeating_weight():
    members = unzipped((PYTORCH / "tied.pt2").read_bytes())
    meta = {"dtype": 7, "layout": 7, "device": {"type": "cpu"}, "storage_offset": {"as_int": 0}}
    meta |= {"sizes": [{"as_int": HUGE}], "strides": [{"as_int": 0}]}
    config = {"config": {"x": {"path_name": "weight_0", "use_pickle": False, "tensor_meta": meta}}}
    return zipped(members | {"archive/data/weights/model_weights_config.json": json.dumps(config)})


SYMBOL = b"Mul(Integer(2), Symbol('s77', positive=True, integer=True))"
WINDOW = f"""%c = stablehlo.constant dense<0.0> : tensor<f32>
%0 = "stablehlo.reduce_window"(%arg0, %c) <{{window_dimensions = dense<1> : tensor<{HUGE}xi64>}}> ({{
^bb0(%a: tensor<f32>, %b: tensor<f32>):
stablehlo.return %a : tensor<f32>
}}) : ({T}, tensor<f32>) -> {T}
return %0 : {T}"""
POOL = f"""{{
(%0) = "pd_op.data" () {{name:"x"}} : () -> tensor<1x1x{HUGE}x2xf32>
(%1) = "pd_op.max_pool2d_with_index" (%0) {{adaptive:true,ceil_mode:false,global_pooling:false,kernel_size:[3,1],\
paddings:[0,0],strides:[1,1]}} : () -> tensor<1x1x3x1xf32>
}}"""
PROGRAMS = {
    "elements": (lambda: text(f"input x : f32[{HUGE}, {HUGE}]"), "beyond the limit of 2^62 elements"),
    "dimensions": (lambda: text(f"input x : f32{[1] * 100_000}"), "100000 dimensions is beyond the limit of 64"),
    "parts": (lambda: text(f"input x : f32[{HUGE}]", f"split(x, sections={HUGE})"), "more parts than the limit"),
    "mesh": (lambda: text(heading=f"mesh(a={HUGE})"), "beyond the limit of 1048576"),
    "world": (lambda: text(heading=f"rank(0) world({HUGE})"), "beyond the limit of 1048576"),
    "meshes": (lambda: text(*(f"mesh m{n}(a={2**20 - n})" for n in range(999))), "more ranks together than the limit"),
    "calls": (lambda: many_calls(5000), "with its calls inlined, this program is beyond the limit"),
    "doubling calls": (lambda: doubling_calls(60), "with its calls inlined, this program is beyond the limit"),
    "deep calls": (lambda: doubling_calls(5000), "nested too deeply"),
    "regions": (lambda: nested_ifs(41), "nested more than 40 deep"),
    "brackets": (lambda: module(f"%0 = stablehlo.tanh %arg0 {'[' * 10**5}"), "nested too deeply"),
    "results": (lambda: module("%0:99999, " * 10**4 + "%1 = stablehlo.tanh"), "more parts than the limit"),
    "splat attribute": (lambda: module(WINDOW), "a table of more entries than the limit"),
    "pooling": (lambda: POOL, "a table of more entries than the limit"),
    "digits in a dump": (lambda: POOL.replace('"x"', f'"x",size:{"1" * 10**6}x'), "a table of more entries"),
    "digits in YAML": (lambda: f"mesh: {{dp: {'1' * 10**6}x}}\ninputs: {{}}\nops: []\noutputs: []", "needs a size"),
    "blocks": (lambda: "{\n" + '() = "pd_op.while" () {\n' * 10**4, "nested more than 40 deep"),
    "json": (lambda: '{"magic": "pir", "program": ' + "[" * 10**6, "nested too deeply"),
    "graph": (
        lambda: claiming(1 << 30, unzipped((PYTORCH / "tied.pt2").read_bytes()), "archive/models/model.json"),
        "unpacks to more than the limit of 512.0 MiB",
    ),
    "nested graph": (lambda: export("tied.pt2", b'"nodes": ', b'"nodes": ' + b"[" * 10**6), "nested too deeply"),
    "power": (lambda: export("dynamic.pt2", SYMBOL, b"Pow(9, Pow(9, 30))"), "too large"),
    "repeated text": (lambda: export("dynamic.pt2", SYMBOL, b"Mul('a', 10**12)"), "cannot read"),
    "broken size": (lambda: export("dynamic.pt2", b"integer=True)", b"integer=True"), "cannot read the size"),
    "code": (lambda: export("dynamic.pt2", SYMBOL, b"__import__('os').mkdir('ran')"), "cannot read"),
}
TENSORS = {
    "header": (lambda: zipped({"x.npy": array_header(HUGE)}), "its 0 bytes are no float32 array"),
    "member": (lambda: claiming(128 + 4 * 10**9, {"x.npy": array_header(10**9)}, "x.npy"), "of memory here"),
    "unbounded method": (lambda: zipped({"x.npy": b""}, zipfile.ZIP_BZIP2), "neither stored nor deflated"),
    "strides": (repeating_weight, "of memory here"),
    "pdiparams": (lambda: bytes(16) + b"\x09\0\0\0\x08\x05\x10" + b"\xff" * 5 + b"\x7f", "ends in the middle"),
}


def refusal(folder, content, *arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))

    (folder / "f").write_bytes(content.encode() if isinstance(content, str) else content)
    environment = ENVIRONMENT | {"OPENBLAS_NUM_THREADS": "1"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, preexec_fn=cap, capture_output=True, text=True
    )
    assert not (folder / "ran").exists()
    return done


@pytest.mark.parametrize(("make", "message"), PROGRAMS.values(), ids=PROGRAMS)
def test_programs(tmp_path, make, message):
    content = make()
    shapes = ["--shape", "x=6,2", "--shape", "y=8,2"] if isinstance(content, bytes) and b"s77" in content else []
    done = refusal(tmp_path, content, "-m", "ircli", "run", "f", *shapes)
    assert done.returncode == 2 and done.stderr.startswith("error: f") and message in done.stderr


@pytest.mark.parametrize(("make", "message"), TENSORS.values(), ids=TENSORS)
def test_tensors(tmp_path, make, message):
    (tmp_path / "f.json").write_bytes((PADDLE / "export" / "model.json").read_bytes())
    done = refusal(tmp_path, make(), "-c", "import ircli; ircli.load_tensors('f')['x']")
    assert (last := done.stderr.partition("InputError: ")[2]).startswith("f: ") and message in last


@pytest.mark.parametrize("count", [3 * 10**8, 10**9])
def test_safetensors_that_do_not_fit_into_memory(tmp_path, count):
    header = json.dumps({"x": {"dtype": "F32", "shape": [count], "data_offsets": [0, 4 * count]}}).encode()
    with open(tmp_path / "large", "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(file.tell() + 4 * count)
    done = refusal(tmp_path, "", "-c", "import ircli; ircli.load_tensors('large')['x']")
    assert "InputError: large: cannot read" in done.stderr and "allocate" in done.stderr


def test_a_huge_constant_of_one_number_takes_no_memory():
    huge = f"tensor<{HUGE}xf32>"
    program = read(module(f"%0 = stablehlo.constant dense<1.5> : {huge}\nreturn %0 : {huge}", "", huge))
    assert f"full(shape=[{HUGE}], value=1.5)  | from m.mlir:3" in ircli.write(program)


def test_a_switch_of_many_branches_stays_within_the_nesting_limit():
    scalar = "tensor<i32>"
    branch = f"{{\n%1 = stablehlo.constant dense<%d> : {scalar}\nstablehlo.return %1 : {scalar}\n}}"
    branches = ", ".join(branch.replace("%d", str(n)) for n in range(50))
    case = f'%0 = "stablehlo.case"(%arg0) ({branches}) : ({scalar}) -> {scalar}\nreturn %0 : {scalar}'
    program = ircli.parse(ircli.write(read(module(case, f"%arg0: {scalar}", scalar))))
    taken = [ircli.run(program, {"arg0": np.int32(index)})["out0"] for index in range(-2, 52)]
    assert taken == [49, 49, *range(50), 49, 49]
