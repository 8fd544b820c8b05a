"""Every test runs with an empty cache, and nbval runs strictly."""

import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

NUMBER = re.compile(r"[-−+]?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?")


def pytest_configure(config):
    cache = Path(tempfile.mkdtemp(prefix="lossbench-"))
    config.add_cleanup(lambda: shutil.rmtree(cache))
    # Kernels are named for their source, and take a minute to build.
    (cache / "kernels").symlink_to(config.cache.mkdir("kernels"))
    os.environ["LOSSBENCH_CACHE"] = str(cache)
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_ignore_collect(collection_path):
    """An experiment that is not in the book has no published runs, and so no outputs to compare."""
    if collection_path.suffix != ".ipynb":
        return None
    from lossbench_lib.experiments import chapters  # loads torch, so only after `pytest_configure`

    return collection_path.name not in {path.name for path in chapters()} or None


def pytest_collectstart(collector):
    if hasattr(collector, "skip_compare"):
        collector.skip_compare += ("stderr", "application/json")  # progress; quoted values again


def pytest_runtest_setup(item):
    if (cell := getattr(item, "cell", None)) is None:
        return
    if cell.execution_count is None:
        pytest.fail("This cell has no stored outputs to compare with. Run `make outputs`.")
    if "varies" in cell.metadata.get("tags", ()):
        # Trained digits differ between processors. The cell's own assertion checks them instead.
        if not re.search(r"^\s*(assert |\S*assert_\w+\()", cell.source, re.MULTILINE):
            pytest.fail("A cell tagged `varies` must assert its result against a reference.")
        item.sanitize = lambda text: NUMBER.sub("#", text) if isinstance(text, str) else text
