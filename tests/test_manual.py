"""The manual's examples, run by the installed wheel outside the checkout."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from lossbench_lib import experiments
from lossbench_lib.storage import PROJECT, load_arrays

pytestmark = pytest.mark.slow


def blocks(page, language):
    text = (PROJECT / "book" / "manual" / f"{page}.md").read_text()
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def python(installed, folder, source):
    environment = os.environ | installed.environment
    (folder / "example.py").write_text(source)
    line = [sys.executable, "example.py"]
    return subprocess.check_output(line, cwd=folder, env=environment, text=True).strip()


def test_the_wheel_holds_its_own_records(installed, tmp_path):
    project = python(installed, tmp_path, "from lossbench_lib.storage import *; print(PROJECT)")
    assert Path(project).is_relative_to(installed.environment["PYTHONPATH"])
    replication = ("beta_sweep", "consistency", "overfitting", "whole_dataset")
    found = installed.json("run", *replication, "--scale=quick", "--minutes=0", cwd=tmp_path)
    assert found == {"runs": 22, "missing": 0}
    found = installed.json("run", "--scale=cpu", "--minutes=0", cwd=tmp_path)
    grids = (experiments.grid(name) for name in experiments.names(in_book=True))
    assert found == {"runs": len({run for grid in grids for run in grid}), "missing": 0}


def test_the_commands_run(installed, verses, tmp_path):
    shutil.copy(verses, tmp_path / "novel.txt")
    (tmp_path / "my_loss.py").write_text(*blocks("compare", "python"))
    for page in ("commands", "compare", "text"):
        for line in "".join(blocks(page, "console")).splitlines():
            arguments = shlex.split(line.removeprefix("$ lossbench"))
            done = installed(*arguments, *["--steps=20"] * (page == "compare"), cwd=tmp_path)
            assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(("page", "printed"), [("records", "mse"), ("extending", " and the")])
def test_the_python_examples_run(installed, tmp_path, page, printed):
    assert printed in python(installed, tmp_path, *blocks(page, "python"))


def test_the_slurm_script_requeues_and_resumes(verses, new_cache, tmp_path):
    cache, steps = new_cache(), [0]
    (tmp_path / "job.sh").write_text(*blocks("hardware", "bash"))
    (tmp_path / "scontrol").write_text('#!/bin/sh\necho "$@" >> requests\n')
    (tmp_path / "scontrol").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    line = ["bash", "job.sh", "train", "--loss=cel", f"--text={verses}", "--steps=1000000"]

    def saved_steps():
        return max(
            (load_arrays(each)[1]["steps"] for each in cache.glob("runs/[!.]*.checkpoint")),
            default=0,
        )

    # Slurm warns the script alone, and pre-empts all of its processes.
    for send, number in [(os.kill, signal.SIGUSR1), *[(os.killpg, signal.SIGTERM)] * 2]:
        with subprocess.Popen(
            [*line, "--width=1", "--batch-size=1"],
            cwd=tmp_path,
            env=os.environ | {"PATH": path, "SLURM_JOB_ID": "7"},
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as job:
            while saved_steps() == steps[-1] and job.poll() is None:
                time.sleep(0.1)
            send(job.pid, number)
            errors = job.communicate()[1]
        assert (f"resuming at step {steps[-1]:,}" in errors) == (len(steps) > 1)
        steps.append(saved_steps())
    assert steps == sorted(set(steps))
    assert (tmp_path / "requests").read_text() == "requeue 7\n"
