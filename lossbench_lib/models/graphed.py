"""The tuned CUDA path: one LSTM layer over a padded batch, in TF32, replayed as CUDA graphs.

Padded batches all have one shape, so their thousands of small kernels are recorded once.
"""

import contextlib
import functools
import gc
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Products are fastest on whole cache lines. An added unit has no weights, and stays at zero.
WIDTH_MULTIPLE = 32
ROW_MULTIPLE = 128  # so that an epoch's last batch has the shape of the others


def graphed_lstm(lstm: nn.Module, tokens: Tensor) -> Tensor:
    """Hidden states [T × B, W] for tokens [T, B]. The next call overwrites them."""
    weight_ih, weight_hh, bias_ih, bias_hh = lstm.parameters()
    width = weight_hh.shape[1]
    added = -width % WIDTH_MULTIPLE
    table = (weight_ih.T + (bias_ih + bias_hh)).unflatten(1, (4, width))
    table = F.pad(table, (0, added)).flatten(1)  # [C, 4W]: each symbol's gate inputs
    weight = F.pad(weight_hh.unflatten(0, (4, width)), (0, added, 0, added)).flatten(0, 1)
    filled = F.pad(tokens, (0, -tokens.shape[1] % ROW_MULTIPLE))
    replay = _record(table.shape, weight.shape, filled.shape, tokens.device)
    hiddens = replay(table, weight, filled).unflatten(0, filled.shape)
    return hiddens[:, : tokens.shape[1], :width].flatten(0, 1)


@functools.cache
def _record(table: torch.Size, weight: torch.Size, tokens: torch.Size, device: torch.device) -> Any:
    # Drop the last shape's graphs first: they hold gigabytes, and a workspace that all would share.
    _record.cache_clear()
    gc.collect()
    examples = (
        torch.zeros(table, device=device, requires_grad=True),
        torch.zeros(weight, device=device, requires_grad=True),
        torch.zeros(tokens, device=device, dtype=torch.int64),
    )
    with torch.cuda.device(device), _with_tf32():
        return torch.cuda.make_graphed_callables(_PaddedLSTM.apply, examples, num_warmup_iters=1)


@contextlib.contextmanager
def _with_tf32() -> Iterator[None]:
    """As cuDNN's LSTM has it by default."""
    products = torch.backends.cuda.matmul
    before, products.fp32_precision = products.fp32_precision, "tf32"
    try:
        yield
    finally:
        products.fp32_precision = before


class _PaddedLSTM(torch.autograd.Function):
    """Autograd would find the weights' gradients step by step. Here each is one large product."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, weight: Tensor, tokens: Tensor) -> Tensor:
        hidden = cell = weight.new_zeros(tokens.shape[1], weight.shape[1])
        hiddens, ctx.steps = [hidden], []
        for from_input in F.embedding(tokens, table):
            earlier = cell
            hidden, cell, gates = torch.ops.aten._thnn_fused_lstm_cell(
                from_input, hidden @ weight.T, earlier
            )
            hiddens.append(hidden)
            ctx.steps.append((earlier, cell, gates))
        stacked, ctx.classes = torch.cat(hiddens), len(table)
        ctx.save_for_backward(weight, tokens, stacked)
        return stacked[len(hidden) :].clone()

    @staticmethod
    def backward(ctx: Any, d_hiddens: Tensor) -> tuple[Tensor | None, ...]:
        weight, tokens, hiddens = ctx.saved_tensors
        rows = tokens.shape[1]
        transposed = weight.T.contiguous()  # tensor cores read both factors along their rows
        d_gates: list[Tensor] = []
        d_cell = weight.new_zeros(rows, weight.shape[1])
        for d_hidden in reversed(d_hiddens.clone().split(rows)):
            if d_gates:
                d_hidden.addmm_(d_gates[-1], transposed.T)
            d_step, d_cell, _ = torch.ops.aten._thnn_fused_lstm_cell_backward_impl(
                d_hidden, d_cell, *ctx.steps.pop(), False
            )
            d_gates.append(d_step)
        stacked = torch.cat(d_gates[::-1])
        one_hot = tokens.flatten()[:, None] == torch.arange(ctx.classes, device=tokens.device)
        return one_hot.float().T @ stacked, stacked.T @ hiddens[:-rows], None
