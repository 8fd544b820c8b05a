"""Execute the notebooks with papermill in a staging folder, and build the HTML book from them."""

import base64
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib import resources
from pathlib import Path
from typing import Any

import loky
import nbformat
import papermill
from traitlets.config import Config

from lossbench_lib.chapter import QUOTED
from lossbench_lib.errors import LossbenchError
from lossbench_lib.experiments import chapters, tagged_source
from lossbench_lib.models import choose_devices
from lossbench_lib.output import check_folder, write_folder
from lossbench_lib.progress import say
from lossbench_lib.spec import Scale
from lossbench_lib.storage import PROJECT

HEADLINE = "book/static/headline.png"


def build(out: Path, scale: str | None = None, device: str = "auto") -> Path:
    """Without a scale, each chapter shows its published records. Return the first page."""
    choose_devices(device)
    check_folder(out)
    parameters: dict[str, Any] = {"device": device}
    if scale is None:
        os.environ["LOSSBENCH_PUBLISHED_ONLY"] = "1"
    else:
        parameters |= {"scale": Scale.named(scale).name, "retrain": scale == "quick"}
    with tempfile.TemporaryDirectory() as folder:
        staging = Path(folder)
        _stage(staging)
        notebooks = chapters()
        # An experiment that trains takes every core by itself.
        with ThreadPoolExecutor(1 if scale else min(4, loky.cpu_count())) as pool:
            pages = pool.map(lambda each: execute(each, parameters), notebooks)
            for notebook, page in zip(notebooks, pages, strict=True):
                _store(page, notebook.name, staging)
        html = _render(staging)
        files = (path for path in html.rglob("*") if path.is_file())
        write_folder(out, {path.relative_to(html).as_posix(): path.read_bytes() for path in files})
    return out.absolute() / "index.html"


def execute(notebook: Path, parameters: dict[str, Any]) -> Any:
    """The executed notebook, without timings, progress or anything else of this one run."""
    say(f"Executing {notebook.name}")
    try:
        with tempfile.TemporaryDirectory() as private:
            # Sockets in a private folder, where the system has them: a port is open to all users.
            sockets = {"transport": "ipc", "ip": f"{private}/kernel"} if os.name == "posix" else {}
            page = papermill.execute_notebook(
                notebook,
                None,
                parameters if tagged_source(notebook, "parameters") else None,
                kernel_name="python3",
                progress_bar=False,
                stderr_file=sys.stderr,
                config=Config(KernelManager=sockets),
                # A busy kernel logs its own shutdown as an error. Cells' errors still raise.
                extra_arguments=["--IPKernelApp.log_level=CRITICAL"],
            )
    except papermill.PapermillExecutionError as error:
        cause = error.evalue if error.ename == "LossbenchError" else f"{error}"
        raise LossbenchError(f"{notebook.name}: {cause}") from None
    page.metadata = {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
        "language_info": {"name": "python", "file_extension": ".py", "pygments_lexer": "ipython3"},
    }
    for cell in page.cells:
        cell.metadata.pop("papermill", None)
        cell.metadata.pop("execution", None)
        if "injected-parameters" in cell.metadata.tags:
            cell.metadata.tags.append("remove-cell")
        if cell.cell_type == "code":
            cell.outputs = [
                each
                for each in cell.outputs
                if each.get("name") != "stderr" and set(each.get("data", ())) != {QUOTED}
            ]
    return page


def headline(page: Any) -> bytes | None:
    """The figure of a cell tagged `headline`, which the first page and the README show."""
    tagged = (cell for cell in page.cells if "headline" in cell.metadata.get("tags", ()))
    return next((base64.b64decode(cell.outputs[0].data["image/png"]) for cell in tagged), None)


def _store(page: Any, name: str, root: Path) -> None:
    nbformat.write(page, root / "notebooks" / name)
    if figure := headline(page):
        (root / HEADLINE).write_bytes(figure)


def _stage(staging: Path) -> None:
    shutil.copytree(PROJECT / "book", staging / "book")
    (staging / "notebooks").mkdir()
    for name in ("_config.yml", "_toc.yml"):
        shutil.copy(PROJECT / name, staging)
    plotly = resources.files("plotly") / "package_data" / "plotly.min.js"
    (staging / "book" / "static" / "plotly.min.js").write_bytes(plotly.read_bytes())


def _render(staging: Path) -> Path:
    say("Writing the HTML")
    jupyter_book = [sys.executable, "-c", "from jupyter_book.cli.main import main; main()"]
    strictly = ["build", str(staging), "--all", "-W", "-n", "--keep-going", "-q"]
    plain = os.environ | {"NO_COLOR": "1"}
    done = subprocess.run([*jupyter_book, *strictly], capture_output=True, text=True, env=plain)
    if done.returncode:
        warnings = done.stderr.partition("Traceback")[0] or done.stderr
        raise LossbenchError(f"Sphinx refused the book:\n{warnings.replace(f'{staging}/', '')}")
    return staging / "_build" / "html"


def refresh(notebook: Path) -> None:
    """Store a notebook's outputs, which nbval compares with from then on."""
    _store(execute(notebook, {}), notebook.name, PROJECT)


if __name__ == "__main__":
    for path in [*map(Path, sys.argv[1:])] or chapters():
        refresh(path)
