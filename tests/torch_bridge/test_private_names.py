"""A private name that torch has dropped costs speed, and nothing else."""

import re
from pathlib import Path

from nopad.torch_bridge import internals


def test_training_needs_none_of_the_names_that_are_looked_up(run_python):
    names = re.findall(r'_find\("(_C\.[\w.]+)"', Path(internals.__file__).read_text("utf-8"))
    assert len(names) > 10
    # Torch itself needs some, so they are gone only while nopad looks.
    code = f"""
import pkgutil, torch
places = [f"torch.{{name}}".rpartition(".") for name in {sorted({*names, "_C._dispatch_keys"})}]
kept = [(pkgutil.resolve_name(owner), last) for owner, _, last in places]
kept = [(owner, last, vars(owner).pop(last)) for owner, last in kept]
import nopad
assert nopad.Ragged.from_list([[1, 2], [3]]).lengths.tolist() == [2, 1]
import nopad.nn
for owner, last, value in kept:
    setattr(owner, last, value)
x = torch.ones(3, requires_grad=True)
pooled = nopad.sequence_pool(nopad.Ragged.from_lengths(x, torch.tensor([2, 1])), "mean")
pooled.sum().backward()
print(pooled.tolist(), x.grad.tolist())
"""
    assert run_python("-c", code).strip() == "[1.0, 1.0] [0.5, 0.5, 1.0]"
