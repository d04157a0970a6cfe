"""Times `ircli check` against the two captures that it is made of.

python benchmarks/check_beside_capture.py WORLD SCRIPT...
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measure import compile_package, machine


def timed(*arguments):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "ircli", *arguments], cwd=folder, check=True, stderr=subprocess.DEVNULL)
        return time.perf_counter() - start


if __name__ == "__main__":
    compile_package()
    print(machine())
    world = sys.argv[1]
    for script in (Path(name).resolve() for name in sys.argv[2:]):
        captures = sum(timed("capture", "--world", ranks, "-o", "ranks", script) for ranks in (world, "1"))
        check = timed("check", "--world", world, script)
        print(f"{script.parent.name}/{script.name}: {check:.1f} s against {captures:.1f} s, {check / captures:.2f}x")
