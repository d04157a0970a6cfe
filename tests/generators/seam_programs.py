"""Random chains of ops that shift, slice and join one sharded dimension."""

from helpers import program

AXES = {"a=2": ["a"], "a=3": ["a"], "a=4": ["a"], "a=2, b=2": ["a", "b", "a*b", "b*a"], "a=2, b=3": ["a", "b", "a*b"]}


def random_seams(rng):
    mesh = rng.choice(list(AXES))
    axes, size = rng.choice(AXES[mesh]), rng.choice((5, 8, 12, 24))
    rows = "4@b" if axes == "a" and "b=2" in mesh else "1"
    count = rows[0]
    lines = [f"input x : f32[{rows}, {size}@{axes}]", f"param w : f32[{size}@{axes}]", "v0 = multiply(x, w)"]
    for step in range(rng.randint(1, 4)):
        x, y, n, other = f"v{step}", f"v{step + 1}", rng.randint(1, 4), f"u{step}"
        kind = rng.choice(("roll", "slice", "pad", "split", "concat", "concat", "double"))
        if kind == "slice" and size > n + 1:
            start = rng.randint(0, n)
            lines.append(f"{y} = slice({x}, axis=1, start={start}, stop={start + size - n})")
            size -= n
        elif kind == "pad":
            lines.append(f"{y} = pad({x}, widths=[[0, 0], [{n - 1}, 1]], value={rng.choice((0, 1.5))})")
            size += n
        elif kind == "split" and size % 2 == 0:
            lines += [f"{other}, g{step} = split({x}, sections=2, axis=1)", f"{y} = multiply({other}, g{step})"]
            size //= 2
        elif kind == "double":
            lines.append(f"{y} = concat({x}, {x}, axis=1)")
            size *= 2
        elif kind == "concat":
            n = rng.choice((n, size))
            lines += rng.choice(
                (
                    [f"input {other} : f32[{rows}, {n}{rng.choice(('', f'@{axes}'))}]"],
                    [f"{other} = full(shape=[{count}, {n}], value={rng.choice((0, 2))}, dtype=f32)"],
                    [f"param c{step} : f32[]", f"{other} = broadcast_to(c{step}, shape=[{count}, {n}])"],
                )
            )
            lines.append(f"{y} = concat({', '.join(rng.sample([x, other], 2))}, axis=1)")
            size += n
        else:
            lines += [f"{other} = roll({x}, shift={rng.choice((n, -n, size // 2))}, axis=1)", f"{y} = tanh({other})"]
    if rng.random() < 0.25:
        lines.append(f"{y}.soft = softmax({y}, axis=1)")
        y += ".soft"
    if rng.random() >= 0.35:
        return program("\n".join([*lines, f"output {y} : f32[{rows}, {size}@{axes}]"]), mesh)
    train = "plan train = {loss: loss, optimizer: {kind: sgd, lr: 0.1}}"
    return program("\n".join([train, *lines, f"s = square({y})", "loss = sum(s)", "output loss"]), mesh)
