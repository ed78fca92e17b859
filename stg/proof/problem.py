"""Seeded weights and data for a small job, the optimizer's constants, and what a step must give."""

from dataclasses import dataclass

import numpy as np

from stg.model.graph import BATCH, SEQUENCE, SLOTS, Role
from stg.model.model import Model, Parameter
from stg.proof.arrays import Array
from stg.synth.setup import Setup

STEPS = 2
LEARNING_RATE, BETAS, EPSILON, WEIGHT_DECAY = 0.05, (0.9, 0.95), 1e-5, 0.1
CLIP_NORM = 0.01  # far below the norm of any random model, so that clipping always acts


@dataclass(frozen=True)
class Problem:
    model: Model
    dims: dict[str, int]  # of the whole batch on one rank
    weights: dict[Parameter, Array]  # tied weights under their owner's name
    data: list[dict[Parameter, Array]]  # for each step

    def owner(self, parameter: Parameter) -> Parameter:
        return self.model.ties.get(parameter, parameter)

    @property
    def loss_scale(self) -> float:
        """The loss is the mean over the whole batch."""
        return 1 / float(np.prod([self.dims[dim] for dim in self.model.layers[-1].block.output.dims]))


@dataclass(frozen=True)
class StepResult:
    loss: float
    gradient_norm: float
    gradients: dict[Parameter, Array]  # before clipping
    weights: dict[Parameter, Array]  # after the update


def make_problem(setup: Setup, seed: int) -> Problem:
    model, chance, batch = setup.model, np.random.default_rng(seed), setup.request.global_batch
    dims = setup.dims | {BATCH: batch, SLOTS: batch * setup.dims[SEQUENCE]}
    weights = {
        (layer.name, tensor): chance.normal(0, 0.5, [dims[dim] for dim in tensor.dims])
        for layer in model.layers
        for tensor in layer.block.parameters
        if (layer.name, tensor) not in model.ties
    }
    # An index picks a row of a table, and a label one of the last dim.
    bounds = {
        (layer.name, tensor): dims[op.inputs[1].dims[0] if op.kind == "embedding" else op.inputs[0].dims[-1]]
        for layer in model.layers
        for op in layer.block.ops
        for tensor in op.inputs
        if tensor.role is Role.DATA
    }
    data = [
        {key: chance.integers(bound, size=[dims[dim] for dim in key[1].dims]) for key, bound in bounds.items()}
        for _ in range(STEPS)
    ]
    return Problem(model, dims, weights, data)


class Adam:
    """AdamW on one array, after clipping by the norm of all the gradients."""

    def __init__(self, weights: Array) -> None:
        self.weights, self.steps = weights, 0
        self.mean, self.square = np.zeros_like(weights), np.zeros_like(weights)

    def step(self, gradient: Array, norm: float) -> None:
        self.steps += 1
        gradient = gradient * min(1.0, CLIP_NORM / (norm + 1e-6))
        self.mean = BETAS[0] * self.mean + (1 - BETAS[0]) * gradient
        self.square = BETAS[1] * self.square + (1 - BETAS[1]) * gradient**2
        mean, square = self.mean / (1 - BETAS[0] ** self.steps), self.square / (1 - BETAS[1] ** self.steps)
        self.weights = self.weights * (1 - LEARNING_RATE * WEIGHT_DECAY) - LEARNING_RATE * mean / (
            np.sqrt(square) + EPSILON
        )
