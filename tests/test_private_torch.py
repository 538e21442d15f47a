"""Each private function of torch beside its fallback, and the library on the fallbacks alone."""

import pkgutil
import re
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
from compat._utils import torch as ours  # noqa: E402

PACKAGE = Path(ours.__file__).parents[1]
Pair = namedtuple("Pair", "first second")
TREE = ([1, "a", (2, None)], {"key": Pair(3, [4.0])})


def both(name):
    (path,) = (path for path in ours.FALLBACKS if path.endswith(name))
    return pkgutil.resolve_name(path), ours.FALLBACKS[path]


@pytest.mark.parametrize("path", [path for path in ours.FALLBACKS if "cuda" not in path])
def test_this_torch_still_has_it(path):
    assert pkgutil.resolve_name(path) is not None


def test_no_other_file_reaches_into_torch():
    private = re.compile(
        r"(?<![\w\"`.])torch(\.\w+)*\._[A-Za-z]|from torch\S* import .*\b_[A-Za-z]"
    )
    # `rglob` does not follow the link to `backends/`.
    files = {*PACKAGE.rglob("*.py"), *(PACKAGE / "_backends").rglob("*.py")} - {Path(ours.__file__)}
    assert [file for file in files if private.search(file.read_text())] == []


def test_trees():
    private, public = both("tree_leaves")
    assert private(TREE) == public(TREE)
    private, public = both("tree_map_only")
    assert repr(private(int, str, TREE)) == repr(public(int, str, TREE))


def test_classes():
    private, public = both("_NormBase")
    for cls in (cls for cls in vars(torch.nn).values() if isinstance(cls, type)):
        assert issubclass(cls, private) == issubclass(cls, public), cls
    private, public = both("_disabled_torch_function_impl")
    assert private is public


def test_the_store(tmp_path):
    options = {"rank": 0, "world_size": 1}
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", **options)
    try:
        for key, store in zip("ab", both("_store"), strict=True):
            assert [store().add(key, 2), store().add(key, 1)] == [2, 3]
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="torch is too old")
def test_on_a_gpu():
    assert len({function() for function in both("_cuda_getDevice")}) == 1
    x, weight = (torch.randn(size, device="cuda").bfloat16() for size in ((32, 16), (2, 16, 16)))
    offs = torch.tensor([16, 32], device="cuda", dtype=torch.int32)
    assert torch.equal(*(function(x, weight, offs) for function in both(":_grouped_mm")))


STEP = """
import pkgutil, sys, torch, compat
if sys.argv[2] == "fallbacks":
    resolve = pkgutil.resolve_name
    pkgutil.resolve_name = lambda path: resolve(path if "wrapper" in path else "torch:gone")
    import compat._utils.torch
    pkgutil.resolve_name = resolve
torch.manual_seed(0)
nn, x, offs = torch.nn, torch.randn(8, 32, requires_grad=True), torch.tensor([3, 8])
model = nn.Sequential(nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32)), nn.Linear(32, 32))
compat.apply_lora(model, "all-linear")
compat.enable_recompute(model)
weight = torch.randn(2, 32, 32, requires_grad=True)
for _ in range(3):
    hidden = compat.grouped_mm(model(x), weight, offs)
    compat.grouped_mm(hidden, compat.quantize(weight, "nvfp4"), offs).square().sum().backward()
grads = [p.grad for p in (x, weight, *model.parameters()) if p.requires_grad]
torch.save([grads, model.state_dict()], sys.argv[1])
"""


@pytest.mark.slow
def test_training_on_the_fallbacks_alone_gives_the_same(tmp_path):
    for way in ("private", "fallbacks"):
        subprocess.run([sys.executable, "-c", STEP, tmp_path / way, way], check=True)
    torch.testing.assert_close(*(torch.load(tmp_path / way) for way in ("private", "fallbacks")))
