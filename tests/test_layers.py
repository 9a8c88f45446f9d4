"""Imports point down, and the light parts of the package stay light."""

import ast
import graphlib
import re
from pathlib import Path

import nopad

LEVEL = {"tensors": 0, "cpu": 1, "gpu": 1, "ops": 2, "nn": 3, "data": 3, "io": 3, "compat": 4}
LEVEL |= {
    "extras": -1,
    "moved": -1,
    "ngram": 1.5,
    "array": 2.5,
    "decoding": 3.5,
    "models": 4,
    "torch_bridge": -1,
    "cli": 5,
}
ROOT = Path(nopad.__file__).parent


def _name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


SOURCES = {_name(path): path.read_text(encoding="utf-8") for path in ROOT.rglob("*.py")}


def _imports(node):
    """The modules of nopad that code imports when it runs, inside functions too."""
    if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
        return set()
    names = []
    if isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        names = [f"{node.module}.{alias.name}" for alias in node.names]
    own = [name.removeprefix("nopad.") for name in names if name.startswith("nopad.")]
    found = {name if name in SOURCES else name.rpartition(".")[0] for name in own} - {""}
    # The bridge's modules load when first named.
    if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "bridge":
        found |= {f"torch_bridge.{node.attr}"} & SOURCES.keys()
    return found.union(*map(_imports, ast.iter_child_nodes(node)))


IMPORTS = {name: _imports(ast.parse(text)) for name, text in SOURCES.items() if name[:2] != "__"}
EDGES = [(user, used) for user, imported in IMPORTS.items() for used in imported]


def test_imports_point_down():
    for user, used in EDGES:
        upper, lower = user.partition(".")[0], used.partition(".")[0]
        assert upper == lower or LEVEL[lower] < LEVEL[upper], f"{user} imports {used}"


def test_there_is_no_circle():
    graphlib.TopologicalSorter(IMPORTS).prepare()


def test_no_family_reaches_into_the_back_end_of_another():
    for user, used in EDGES:
        family = re.match(r"ops\.(\w+)\.(cpu|gpu)\b", used)
        if family and user.startswith("ops."):
            assert family[1] in (user.split(".")[1], "rows"), f"{user} imports {used}"


def test_rows_needs_no_family():
    for user, used in EDGES:
        if user.startswith("ops.rows") and used.startswith("ops."):
            assert used.split(".")[1] in ("rows", "operator"), f"{user} imports {used}"


def test_one_module_has_the_private_names_of_torch():
    private = re.compile(
        r"\b(torch|forward_ad)(\.\w+)*(\.| import )_[a-zA-Z]"
        r"|\._(C|pytree|subclasses|ragged_idx|flat_weights\w*|schema|opname)\b"
        r"|\._(indices|values|nnz)\("
    )
    for name, text in SOURCES.items():
        # To ask whether a module is loaded uses nothing of it.
        found = private.search(re.sub(r'"torch._dynamo" not in', "", text))
        assert not found or name == "torch_bridge.internals", f"{name} uses {found[0]}"


def test_only_the_bridge_asks_whether_torch_is_tracing():
    asks = re.compile(
        r"\bis_(\w*trac(ed|ing)|\w*compiling|exporting|transforming|in_onnx_export)\("
    )
    for name, text in SOURCES.items():
        # Kernel code has a tracer of its own.
        if not name.startswith(("torch_bridge", "cpu.")):
            assert not (found := asks.search(text)), f"{name} asks {found[0]}"


def test_one_module_has_the_private_names_of_numba():
    private = re.compile(r"^\s*(from|import) numba\.(?!extending\b)", re.MULTILINE)
    assert [name for name, text in SOURCES.items() if private.search(text)] == [
        "cpu.compiler.numba_internals"
    ]


def test_two_modules_name_instructions():
    naming = [name for name, text in SOURCES.items() if re.search(r"llvm\.(x86|aarch64)", text)]
    assert sorted(naming) == ["cpu.amx", "cpu.instructions"]


def test_import_loads_nothing_heavy(run_python):
    code = (
        "import sys, nopad; print(sorted({'numba', 'scipy', 'torch', 'triton'} & {*sys.modules}))"
    )
    assert run_python("-c", code).strip() == "[]"


def test_every_public_name_works_without_torch(run_python):
    code = "import sys; sys.modules['torch'] = None; from nopad import *; print(Ragged.__name__)"
    assert run_python("-c", code).strip() == "Ragged"


def test_the_first_call_may_be_a_compiled_one(run_python):
    code = """
import nopad, torch
def pool(values, lengths):
    return nopad.sequence_pool(nopad.Ragged.from_lengths(values, lengths), "sum")
print(torch.compile(pool, fullgraph=True, backend="eager")(torch.ones(3), [2, 1]).tolist())
"""
    assert run_python("-c", code).strip() == "[2.0, 1.0]"
