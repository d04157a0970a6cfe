"""A small language model, with random plans for training it."""

from helpers import program

from ircli.ir.plan import Plan

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero-bubble")


def model(mesh, train, batch=8, layers=4, chunks=1, tied=False, skip=False, drop=False, sequence=False):
    """A small language model with a masked loss, sharded as Megatron would."""
    head = "table" if tied else "head"
    lines = [
        f"input ids : i64[{batch}@dp, 4]\ninput labels : i64[{batch}@dp, 4]",
        "param table : f32[12@tp, 6]" + ("" if tied else "\nparam head : f32[12@tp, 6]"),
        "h0 = embedding(table, ids) | in embed",
    ]
    for n in range(layers):
        at = f"| in layers.{n}"
        lines += [
            f"param gain{n} : f32[6]\nparam up{n} : f32[6, 8@tp]\nparam down{n} : f32[8@tp, 6]",
            f"n{n} = rms_norm(h{n}, gain{n}) {at}.norm\nu{n} = matmul(n{n}, up{n}) {at}",
            f"a{n} = {'dropout' if drop else 'gelu'}(u{n}) {at}\nd{n} = matmul(a{n}, down{n}) {at}",
            f"h{n + 1} = add(h{n}, d{n}) {at}",
        ]
    lines += [
        f"last = {'add(h0, ' if skip else 'tanh('}h{layers}) | in head",
        f'logits = einsum(last, {head}, equation="bsd,vd->bsv") | in head',
        f"flat = reshape(logits, shape=[{batch * 4}, 12])\nwanted = reshape(labels, shape=[{batch * 4}])",
        "loss = cross_entropy(flat, wanted)\noutput loss, logits",
    ]
    plan = {
        "stages": {"axis": "pp", "chunks": chunks},
        "train": {"loss": "loss", "optimizer": {"kind": "sgd", "lr": 0.5}} | train,
    }
    if sequence:
        plan["activations"] = {"*.norm:in": ["dp", "tp", None]}
    sizes = {"pp": 1, "dp": 1, "tp": 1} | mesh
    axes = ", ".join(f"{axis}={size}" for axis, size in sizes.items())
    return program("\n".join(lines), axes).replace(plan=Plan.of(plan))


def random_plan(rng, even=False):
    mesh = {"pp": rng.choice((1, 2, 2, 3)), "dp": rng.choice((1, 2)), "tp": rng.choice((1, 2))}
    train = {"micro_batches": rng.randint(1, 5), "schedule": rng.choice(SCHEDULES)}
    options = {
        "optimizer": {"kind": "adamw", "lr": 0.1, "eps": 0.1},
        "clip_norm": 0.1,
        "zero": {"stage": rng.randint(1, 3), "axis": rng.choice((["dp"], ["dp", "tp"]))},
        "recompute": ["layers.*"],
        "precision": "bf16",
    }
    train |= {key: value for key, value in options.items() if rng.random() < 0.5}
    flags = {flag: rng.random() < 0.4 for flag in ("tied", "skip", "drop", "sequence")}
    chunks = rng.choice((1, 2)) if mesh["pp"] == 2 else 1
    return model(
        mesh,
        train,
        batch=mesh["dp"] * (2 * train["micro_batches"] if even else rng.choice((5, 6))),
        chunks=chunks,
        **flags,
    )
