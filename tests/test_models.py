"""Each path through the model, against a padded nn.LSTM written from the thesis's description."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lossbench_lib import losses
from lossbench_lib.errors import LossbenchError
from lossbench_lib.models import MODELS, Backend, CharacterModel, backend, cell
from lossbench_lib.models.kernels import CompilerError
from lossbench_lib.spec import FAIR, THESIS, THESIS_LOSSES, Run
from lossbench_lib.train import Trainer
from lossbench_lib.verify import check_backend

TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


def reference(trainer):
    """The first batch's loss and gradients, in float64."""
    run, corpus, classes = trainer.run, trainer.corpus, trainer.model.classes
    lstm, readout = nn.LSTM(classes, run.width).double(), nn.Linear(run.width, classes).double()
    lstm.load_state_dict(trainer.model.body.state_dict())
    readout.load_state_dict(trainer.model.readout.state_dict())
    rows = [
        [corpus.vocabulary.alphabet.index(symbol) + 1 for symbol in corpus.sentence(number)]
        for number in trainer.schedule.sentences(0)
    ]
    if run.protocol == THESIS:
        grid = torch.tensor([row + [0] * (corpus.longest - len(row)) for row in rows]).T
    else:
        grid = nn.utils.rnn.pad_sequence([torch.tensor([0, *row, 0]) for row in rows])
    logits, targets = readout(lstm(F.one_hot(grid[:-1], classes).double())[0]), grid[1:]
    each = losses.get(run.loss)(logits.flatten(0, 1), targets.flatten()).view_as(targets)
    if run.protocol == THESIS:
        loss = 0.9 * each[targets != 0].mean() + 0.1 * each[targets == 0].mean()
    else:
        loss = torch.cat([each[: len(row) + 1, at] for at, row in enumerate(rows)]).mean()
        start = torch.zeros(1, classes, dtype=torch.float64, requires_grad=True)
        slope = torch.autograd.grad(losses.get(run.loss)(start, torch.tensor([0])), start)[0]
        loss = loss * (1 - 1 / classes) ** 0.5 / slope.norm()
    return [loss, *torch.autograd.grad(loss, [*lstm.parameters(), *readout.parameters()])]


def assert_matches_reference(run, corpus, dtype, tuned):
    if tuned and not backend.can_compile(dtype):
        pytest.skip(f"This machine has no tuned path in {dtype}.")
    trainer = Trainer(run, corpus, backend=Backend("cpu", dtype, tuned))
    with torch.no_grad():  # out of the range where the gates are nearly linear
        trainer.model.body.weight_ih_l0.mul_(12)
    step = trainer.differentiate()
    for ours, theirs in zip([step.loss, *step.gradients], reference(trainer), strict=True):
        assert (ours - theirs).norm() <= TOLERANCE[dtype] * theirs.norm()


@pytest.mark.parametrize("loss", THESIS_LOSSES)
@pytest.mark.parametrize("protocol", [FAIR, THESIS], ids=["fair", "thesis"])
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("tuned", [False, True], ids=["plain", "tuned"])
def test_loss_and_every_gradient_equal_a_padded_lstm(builtin, loss, protocol, dtype, tuned):
    run = Run(loss=loss, protocol=protocol, width=24, batch_size=9, sentences=500)
    assert_matches_reference(run, builtin, dtype, tuned)


@pytest.mark.parametrize("seed", range(12))
def test_the_tuned_kernels_take_any_width_and_batch(builtin, seed):
    stream = np.random.RandomState(seed)
    width, batch_size = ([1, 1], [1, 40], [36, 1], *[stream.randint(2, 90, 2).tolist()] * 9)[seed]
    run = Run(width=width, batch_size=batch_size, seed=seed, sentences=500)
    assert_matches_reference(run, builtin, torch.float32, tuned=True)


@pytest.mark.parametrize("batch_size", [33, 64, 70, 128])
def test_the_plain_path_is_the_same_in_bands(builtin, batch_size):
    run = Run(width=8, batch_size=batch_size, sentences=500)
    assert_matches_reference(run, builtin, torch.float32, tuned=False)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("batch_size", [9, 70])
def test_each_model_gives_a_sentence_in_a_batch_what_it_gives_it_alone(builtin, name, batch_size):
    run = Run(model=name, width=16, batch_size=batch_size, sentences=500, precision="float32")
    trainer = Trainer(run, builtin)
    batch, _, logits, _, gradients = trainer.differentiate()
    alone = torch.cat([trainer.model(row[:, None])[0] for row in batch.grid.T], 1)
    alone = alone.flatten(0, 1)[batch.positions]
    torch.testing.assert_close(logits, alone)
    loss = torch.nn.functional.cross_entropy(alone, batch.targets)
    torch.testing.assert_close(gradients, torch.autograd.grad(loss, trainer.adam.weights))


def test_the_transformer_equals_attention_written_out():
    model = CharacterModel.of(Run(model="transformer", width=16, layers=2), 5).double()
    tokens = torch.tensor(np.random.RandomState(0).randint(5, size=9))
    turns = torch.outer(torch.arange(9.0), 1000 ** -torch.tensor([0, 0.5])).mul(1j).exp()

    def standard(x):
        return (x - x.mean(-1, True)) / (x.var(-1, correction=0, keepdim=True) + 1e-5).sqrt()

    stream = standard(model.body.embedding.weight.T[tokens])
    for block in model.body.blocks:
        queries, keys, values = block.project(standard(stream)).view(9, 3, 4, 4).permute(1, 2, 0, 3)
        queries, keys = (torch.complex(*each.chunk(2, -1)) * turns for each in (queries, keys))
        scores = (queries @ keys.mH).real / 2 + torch.full((9, 9), -torch.inf).triu(1)
        stream = stream + block.merge(torch.cat(list(scores.softmax(-1) @ values), -1))
        stream = stream + block.mlp(standard(stream))
    expected = model.readout(standard(stream))
    torch.testing.assert_close(model(tokens[:, None])[0][:, 0], expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", MODELS)
def test_reading_in_pieces_equals_reading_at_once(name):
    model = CharacterModel.of(Run(model=name, width=16, layers=2), 5)
    tokens, state, pieces = torch.tensor(np.random.RandomState(0).randint(5, size=(9, 3))), None, []
    for piece in tokens.split([1, 4, 1, 3]):
        logits, state = model(piece, state)
        pieces.append(logits)
    torch.testing.assert_close(torch.cat(pieces), model(tokens)[0])


@pytest.mark.parametrize("name", MODELS)
def test_every_model_has_its_float32_gradients_in_bfloat16(builtin, name):
    run = Run(model=name, width=32, sentences=500)
    assert 0 < check_backend(run, builtin, Backend("cpu", torch.bfloat16)) < 0.05


@pytest.mark.parametrize("name", ["lstm", "gru", "rnn"])
def test_bfloat16_stays_close_over_hundreds_of_steps_without_onednn(builtin, name, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    run = Run(model=name, protocol=THESIS, width=16, sentences=500)
    assert 0 < check_backend(run, builtin, Backend("cpu", torch.bfloat16)) < 0.01


def test_the_kernels_tanh_is_within_its_stated_error():
    x = torch.cat([torch.linspace(-12, 12, 200_001), torch.tensor([-1e30, 1e30])])
    assert (cell.tanh(x) - x.double().tanh()).abs().max() < 5e-7


def test_the_parameter_count_is_the_thesis():
    assert sum(each.numel() for each in CharacterModel(36, 1500).parameters()) == 9_282_036


def test_a_seed_fixes_the_weights_whatever_the_loss_or_protocol():
    def weights(**changes):
        return CharacterModel.of(Run(width=64, **changes), 36).weights()["body.weight_hh_l0"]

    assert np.array_equal(weights(), weights(loss="mse", protocol=THESIS))
    assert not np.array_equal(weights(), weights(seed=1))
    assert 0.124 < np.abs(weights()).max() <= 64**-0.5


def test_without_a_compiler_the_plain_path_serves(monkeypatch, capsys):
    def fail(_):
        raise CompilerError("no compiler")

    monkeypatch.setattr(backend, "cell_kernels", fail)
    monkeypatch.setattr(backend, "can_compile", backend.can_compile.__wrapped__)
    assert not backend.choose_backend(Run(precision="float32"), "cpu", 1000).tuned
    assert "plain path" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("capabilities", "dtype"),
    [
        ({"avx512_bf16": True}, torch.bfloat16),
        ({"amx_bf16": True}, torch.bfloat16),
        ({"avx512_f": True}, torch.float32),
    ],
)
def test_bfloat16_is_chosen_only_where_it_is_fast(monkeypatch, capabilities, dtype):
    monkeypatch.delenv("LOSSBENCH_PRECISION", raising=False)
    monkeypatch.setattr(backend, "cpu_capabilities", lambda: capabilities)
    assert backend.choose_dtype(Run(), "cpu") == dtype


def test_the_device_check_passes_bfloat16_and_catches_flushed_gradients(builtin):
    class Flushing(Backend):
        def forward(self, model, batch):
            hidden, logits = super().forward(model, batch)
            logits.register_hook(lambda gradient: gradient.half().float())
            return hidden, logits

    run = Run(width=16, protocol=THESIS)
    assert 0 < check_backend(run, builtin, Backend("cpu", torch.bfloat16)) < 0.05
    with pytest.raises(LossbenchError, match=r"gradient of .* is off"):
        check_backend(run, builtin, Flushing())
