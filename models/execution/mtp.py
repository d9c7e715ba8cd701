"""Feeds a layer for multi-token prediction with the model's hidden states.

They are kept beside the model's keys and values, block for block, so the layer can catch up at any time.
"""

import torch
from torch import Tensor

from ..architectures.mtp import MultiTokenPredictor
from ..kernels.interface import ForwardOutputs
from ..step.batch import Batch
from ..step.limits import BLOCK_TOKENS
from .runner import Runner


def connect(model: Runner, predictor: Runner) -> None:
    """The predictor's rows then have a second table: the model's, or -1s to go on from its own state."""
    assert isinstance(predictor.model, MultiTokenPredictor)
    inputs, model_forward, predictor_forward = predictor.model.states, model.forward, predictor.forward
    theirs, own = _new_store(model), _new_store(predictor)

    def forward(batch: Batch) -> ForwardOutputs:
        sources, targets = batch.copies[0].view(-1, 2).unbind(1)
        theirs[targets] = theirs[sources]
        return _keep(model_forward(batch), theirs, batch)

    def predict(batch: Batch) -> ForwardOutputs:
        blocks, slots = _places(batch, 1, batch.positions)
        before = own[_places(batch, 0, (batch.positions - 1).clamp(min=0))]
        inputs[: len(blocks)] = torch.where(blocks[:, None] >= 0, theirs[blocks, slots], before)
        return _keep(predictor_forward(batch), own, batch)

    model.forward, predictor.forward = forward, predict


def _new_store(runner: Runner) -> Tensor:
    shape = runner.groups[0].blocks, BLOCK_TOKENS, runner.limits.hidden
    return torch.zeros(shape, dtype=runner.kernels.dtype, device=runner.kernels.device)


def _places(batch: Batch, table: int, positions: Tensor) -> tuple[Tensor, Tensor]:
    return batch.blocks[batch.tables[table] + positions // BLOCK_TOKENS], positions % BLOCK_TOKENS


def _keep(outputs: ForwardOutputs, store: Tensor, batch: Batch) -> ForwardOutputs:
    store[_places(batch, 0, batch.positions)] = outputs.hidden[: len(batch.positions)].to(store.dtype)
    return outputs
