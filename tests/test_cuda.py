"""The CUDA path against the CPU's. These are skipped on a machine without a GPU."""

import numpy as np
import pytest
import torch

from lossbench_lib import experiments, records, verify
from lossbench_lib.models import MODELS
from lossbench_lib.spec import FAIR, THESIS, Run
from lossbench_lib.train import Trainer
from lossbench_lib.workers import train_slice

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch finds no GPU.")
GPU = "cuda:0"


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("protocol", [FAIR, THESIS], ids=["fair", "thesis"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_each_loss_and_gradient_is_the_cpus(builtin, model, protocol, precision):
    run = Run(model=model, protocol=protocol, width=64, sentences=500, precision=precision)
    tolerance = verify.DEVICE_TOLERANCE[getattr(torch, precision)]
    assert 0 < verify.check_device(run, builtin, GPU) < tolerance


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_first_steps_are_those_of_the_published_records(builtin, precision, monkeypatch):
    monkeypatch.setenv("LOSSBENCH_PRECISION", precision)
    for run in experiments.grid("consistency", "quick")[:4]:
        error = verify.record_error(records.find_published(run), builtin, GPU)
        assert error < verify.RECORD_TOLERANCE


@pytest.mark.parametrize("protocol", [FAIR, THESIS], ids=["fair", "thesis"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_a_run_in_slices_equals_one_in_a_piece(builtin, protocol, precision):
    run = Run(protocol=protocol, width=64, sentences=500, steps=6, precision=precision)
    whole, part = train_slice(run, builtin, None, GPU, 60), train_slice(run, builtin, None, GPU, 0)
    while not part.record:
        part = train_slice(run, builtin, part.snapshot, GPU, 0)
    for name, weights in whole.snapshot.arrays.items():
        assert np.array_equal(weights, part.snapshot.arrays[name])
    assert whole.record["held_out"] == part.record["held_out"]


def test_a_checkpoint_from_the_gpu_goes_on_on_the_cpu(builtin):
    run = Run(width=64, sentences=500, steps=6, precision="float32")
    moved = train_slice(run, builtin, train_slice(run, builtin, None, GPU, 0).snapshot, "cpu", 60)
    trainer = Trainer(run, builtin)
    trainer.advance()
    assert [each["device"] for each in moved.record["environments"]] == ["cuda", "cpu"]
    assert moved.record.final("validation") == pytest.approx(
        trainer.record().final("validation"), rel=1e-3
    )
