"""Time `import nopad`, and each family's first result with a cold and with a warm kernel cache.

Every figure is the wall time of a whole new Python process, on NumPy arrays in float32.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

INPUTS = """
import numpy as np, nopad
def ones(*shape): return np.ones(shape, "float32")
x = nopad.Ragged.from_lengths(ones(9, 4), [6, 3])
ids = nopad.Ragged.from_lengths(np.arange(9) % 3 + 1, [6, 3])
"""
FIRST_CALLS = {
    "rnn": "nopad.FrozenRNN('lstm', dict(weight_ih_l0=ones(16, 4), weight_hh_l0=ones(16, 4)))(x)",
    "ctc": "nopad.ctc_loss(x, ids)",
    "crf": "nopad.crf_loss(x, ids, ones(4, 4))",
    "take": "nopad.take(ones(4, 4), ids)",
    "dot": "nopad.dot(nopad.to_format(ones(4, 4), 'csr'), ones(4, 4))",
    "sequence": "nopad.sequence_pool(x, 'mean')",
}


def seconds(code, cache, repeats):
    """The median time of a process that runs `code`."""
    variables, times = os.environ | {"NOPAD_CACHE_DIR": cache}, []
    for _ in range(repeats):
        start = time.perf_counter()
        done = subprocess.run([sys.executable, "-c", code], env=variables, capture_output=True)
        times.append(time.perf_counter() - start)
        if done.returncode:
            sys.exit(done.stderr.decode())
    return statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="of each warm start")
    repeats = parser.parse_args().repeats
    print("| Up to | Cold cache (s) | Warm cache (s) |\n| --- | ---: | ---: |")
    cases = {f"first result: {name}": INPUTS + call for name, call in FIRST_CALLS.items()}
    for name, code in {"`import nopad`": "import nopad", **cases}.items():
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = seconds(code, cache, 1), seconds(code, cache, repeats)
        print(f"| {name} | {cold:.2f} | {warm:.2f} |", flush=True)


if __name__ == "__main__":
    main()
