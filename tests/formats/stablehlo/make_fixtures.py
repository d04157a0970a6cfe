"""Writes the fixtures with JAX: python tests/formats/stablehlo/make_fixtures.py [--out DIR] [--draws N] [NAME]...

A fixture is a compressed .npz with the arguments, JAX's results, and the module in its printed and generic forms.
For a longer search, write many draws elsewhere and name that folder in IRCLI_JAX_FIXTURES when running the tests.
"""

import argparse
import json
import os
import re
from pathlib import Path

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"

import jax
import numpy as np
from jax import export
from jax_cases import CASES
from jax_draws import DRAWS
from jaxlib.mlir.dialects import stablehlo

HERE = Path(__file__).resolve().parent


def texts(name, function, args):
    if name == "exported":
        symbolic = jax.ShapeDtypeStruct(export.symbolic_shape("n, 6", constraints=["n >= 2"]), args[0].dtype)
        return {"printed": export.export(function)(symbolic, *args[1:]).mlir_module()}
    lowered = function.lower(*args)
    forms = {
        "printed": lowered.as_text(),
        "generic": lowered.compiler_ir().operation.get_asm(print_generic_op_form=True),
    }
    return forms | ({"located": lowered.as_text(debug_info=True)} if name == "attention_step" else {})


def write(folder, name, function, *args):
    function = jax.jit(function, keep_unused=True)
    # Source locations keep a file's name, and lose its folder.
    arrays = {form: np.bytes_(re.sub(r'"/[^"]*/', '"', text)) for form, text in texts(name, function, args).items()}
    for prefix, tree in (("arg", args), ("out", function(*args))):
        for index, leaf in enumerate(jax.tree.leaves(tree)):
            arrays[f"{prefix}{index}"] = np.asarray(leaf, "f4" if leaf.dtype == "bfloat16" else None)
    np.savez_compressed(folder / f"{name}.npz", **arrays)


def write_op_names(folder):
    names = sorted({kind.OPERATION_NAME for kind in vars(stablehlo).values() if hasattr(kind, "OPERATION_NAME")})
    listed = {"version": stablehlo.get_current_version(), "jax": jax.__version__, "ops": names}
    (folder / "op_names.json").write_text(json.dumps(listed, indent=1) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*CASES, *DRAWS])
    parser.add_argument("--out", type=Path, default=HERE / "fixtures")
    parser.add_argument("--draws", type=int, default=6)
    options = parser.parse_args()
    options.out.mkdir(exist_ok=True)
    write_op_names(options.out)
    for name in options.names:
        if name in CASES:
            write(options.out, name, *CASES[name](np.random.default_rng(0)))
        for seed in range(options.draws if name in DRAWS else 0):
            write(options.out, f"{name}_{seed}", *DRAWS[name](np.random.default_rng(seed)))


if __name__ == "__main__":
    main()
