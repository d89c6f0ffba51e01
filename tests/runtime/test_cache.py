"""The kernel cache, on a small kernel in a fresh process each time."""

import os
import subprocess
import time
from pathlib import Path

import pytest

from support import python

KERNEL = """
from pgtorch._runtime.compiled import lean_kernel
from limits import LIMIT

@lean_kernel
def shifted(x):
    return x + LIMIT
"""
CALL = "import small; print(small.shifted(1.0), len(small.shifted.stats.cache_hits))"


def call(before=""):
    """The kernel's result, and whether it came from the cache."""
    environment = os.environ | {"NUMBA_CACHE_DIR": os.path.abspath("cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    result = subprocess.run(python("-c", before + CALL), env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    value, hits = result.stdout.split()
    return float(value), hits == "1"


@pytest.fixture(autouse=True)
def _a_kernel_with_a_constant_from_elsewhere():
    Path("small.py").write_text(KERNEL)
    Path("limits.py").write_text("LIMIT = 2.0")


@pytest.mark.slow
def test_a_changed_constant_recompiles():
    assert [call(), call()] == [(3, False), (3, True)]
    Path("limits.py").write_text("LIMIT = 5.0")
    assert call() == (6, False)


@pytest.mark.slow
def test_a_damaged_file_is_compiled_afresh():
    call()
    for damage in (lambda b: b"", lambda b: b[:-99], lambda b: b[:500] + bytes(2000) + b[2500:]):
        for path in Path("cache").rglob("*shifted*"):
            path.write_bytes(damage(path.read_bytes()))
        assert call() == (3, False)
    assert call() == (3, True)


@pytest.mark.slow
def test_a_kernel_whose_argument_has_moved_to_another_module_is_compiled_afresh():
    Path("small.py").write_text(KERNEL + "\n@lean_kernel\ndef first(pair):\n    return pair.x\n")
    for module in ("before", "after"):
        Path(f"{module}.py").write_text("import collections\nPair = collections.namedtuple('Pair', 'x y')")
        call(f"import small, {module}; assert small.first({module}.Pair(1.0, 2.0)) == 1; ")
        Path(f"{module}.py").unlink()


def test_a_full_disk_costs_only_the_cache():
    full = "import resource, signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN); "
    assert call(full + "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); ") == (3, False)


def test_kernels_that_nothing_has_loaded_for_a_month_are_pruned():
    Path("cache/pgtorch").mkdir(parents=True)
    for name, modified in ((f"old-{'0' * 32}", 0), (f"recent-{'0' * 32}", time.time()), ("notes.txt", 0)):
        (path := Path("cache/pgtorch", name)).touch()
        os.utime(path, (modified, modified))
    call()
    assert {path.name.partition("-")[0] for path in Path("cache/pgtorch").iterdir()} == {
        "recent",
        "notes.txt",
        "shifted",
    }
