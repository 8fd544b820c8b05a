"""Choose the device, the precision and the path, and run a batch on them."""

import functools
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from lossbench_lib.corpus.batches import Batch
from lossbench_lib.errors import LossbenchError, unknown
from lossbench_lib.models.cell import cell_kernels
from lossbench_lib.models.kernels import CompilerError, cpu_capabilities
from lossbench_lib.models.network import PIECE, CharacterModel, onednn_has_bfloat16
from lossbench_lib.models.ragged import ragged_lstm
from lossbench_lib.spec import PRECISIONS, Run

# Steps × batch size × width². A run of a few seconds should not wait for the compiler.
WORTH_COMPILING = 2e8
BAND = 32  # rows, unless the model's body names its own `band`
# oneDNN generates code for each new shape, so a band's length is a multiple of this.
LENGTH_MULTIPLE = 8
_FIRST_CUDNN_WITH_BFLOAT16 = 91300


@dataclass(frozen=True)
class Backend:
    device: str = "cpu"
    dtype: torch.dtype = torch.float32  # of the products; weights and losses are always float32
    tuned: bool = False

    def forward(self, model: CharacterModel, batch: Batch) -> tuple[Tensor, Tensor]:
        """Hidden states [N, W] and logits [N, C] at the batch's positions."""
        count, band = len(batch.positions), getattr(model.body, "band", BAND)
        if self.tuned:
            hidden = ragged_lstm(model.body, batch.inputs, batch.rows, self.dtype)
        elif self.device == "cpu" and isinstance(model.body, nn.GRU | nn.RNN):
            hidden = _in_pieces(model, batch, self.dtype)
        elif self.device == "cpu" and batch.rows[-1] <= batch.rows[0] - band:
            hidden = _in_bands(model, batch, band, self.dtype)
        else:
            hidden = model.hidden(batch.grid, dtype=self.dtype)[0].flatten(0, 1)
            hidden = hidden if len(hidden) == count else hidden.index_select(0, batch.positions)
        return hidden[:count], model.logits(hidden)[:count]

    def describe(self) -> dict[str, str]:
        kind = torch.device(self.device).type
        precision = str(self.dtype).removeprefix("torch.")
        if kind == "cuda" and self.dtype == torch.float32 and _has_tensor_cores(self.device):
            precision = "float32 (TF32)"
        return {
            "device": kind,
            "hardware": torch.cuda.get_device_name(self.device) if kind == "cuda" else cpu_name(),
            "precision": precision,
            "path": "tuned" if self.tuned else "plain",
        }


def _in_bands(model: CharacterModel, batch: Batch, size: int, dtype: torch.dtype) -> Tensor:
    """The plain path, with each band of rows padded only to about its own longest sentence."""
    places = torch.empty_like(batch.grid)  # of each position, among the bands' outputs
    outputs: list[Tensor] = []
    for first in range(0, batch.rows[0], size):
        length = sum(rows > first for rows in batch.rows)
        band = slice(length + -length % LENGTH_MULTIPLE), slice(first, first + size)
        tokens = batch.grid[band]
        places[band] = sum(map(len, outputs)) + torch.arange(tokens.numel()).view_as(tokens)
        outputs.append(model.hidden(tokens, dtype=dtype)[0].flatten(0, 1))
    return torch.cat(outputs).index_select(0, places.flatten()[batch.positions])


def _in_pieces(model: CharacterModel, batch: Batch, dtype: torch.dtype) -> Tensor:
    """The plain path for a body that PyTorch steps through: rows leave as their sentences end."""
    outputs, state = [], None
    for first in range(0, len(batch.rows), PIECE):
        rows = batch.rows[first : first + PIECE]
        state = None if state is None else state[:, : rows[0]]
        hidden, state = model.hidden(batch.grid[first : first + PIECE, : rows[0]], state, dtype)
        running = torch.arange(rows[0]) < torch.tensor(rows)[:, None]
        outputs.append(hidden.flatten(0, 1).index_select(0, running.flatten().nonzero()[:, 0]))
    return torch.cat(outputs)


def choose_devices(device: str = "auto") -> list[str]:
    """Every GPU where there is one, and otherwise the CPU."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    others = ["cpu", *(["mps"] if torch.backends.mps.is_available() else [])]
    if device == "auto" or (device == "cuda" and gpus):
        return gpus or ["cpu"]
    if device in gpus + others:
        return [device]
    if device.startswith(("cuda", "mps")):
        choices = ", ".join(["auto", *others, *gpus])
        raise LossbenchError(f"PyTorch finds no device {device!r} here. Choose from: {choices}.")
    raise unknown("device", device, ["auto", "cuda", *others, *gpus])


def choose_backend(run: Run, device: str, steps: int) -> Backend:
    dtype = choose_dtype(run, device)
    return Backend(device, dtype, tuned=would_tune(run, device, steps) and can_compile(dtype))


def would_tune(run: Run, device: str, steps: int) -> bool:
    is_long = steps * run.batch_size * run.width**2 >= WORTH_COMPILING
    return is_long and (device, run.model, run.layers) == ("cpu", "lstm", 1)


def choose_dtype(run: Run, device: str) -> torch.dtype:
    precision = run.precision
    if precision == "auto":
        precision = os.environ.get("LOSSBENCH_PRECISION") or "auto"
    if precision not in PRECISIONS:
        raise unknown("LOSSBENCH_PRECISION", precision, PRECISIONS)
    if precision == "auto":
        precision = "bfloat16" if has_fast_bfloat16(device) else "float32"
    return getattr(torch, precision)


def has_fast_bfloat16(device: str) -> bool:
    if device.startswith("cuda"):
        cudnn = torch.backends.cudnn.version() or 0
        return _has_tensor_cores(device) and cudnn >= _FIRST_CUDNN_WITH_BFLOAT16
    # oneDNN also claims bfloat16 on plain AVX-512, where it is slower than float32.
    capabilities = cpu_capabilities()
    return device == "cpu" and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


@functools.cache
def can_compile(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16 and not onednn_has_bfloat16():
        return False
    try:
        cell_kernels(dtype)
    except CompilerError as error:
        print(f"Using the slower, plain path: compiling failed ({error}).", file=sys.stderr)
        return False
    return True


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def _has_tensor_cores(device: str) -> bool:
    """Those that do bfloat16 and TF32: Ampere and later."""
    return torch.cuda.get_device_capability(device)[0] >= 8
