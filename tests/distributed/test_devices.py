"""Choices of device and type that matter only on an accelerator, as far as they show without one."""

import copy

import pytest
import ranks
import torch
from runs import strategy_of
from torch import nn

from wholebatch.distributed.communicator import Communicator
from wholebatch.distributed.engine import Engine
from wholebatch.training.strategies.base import Stored

HOST, GPU = torch.device("cpu"), torch.device("cuda", 3)


@pytest.mark.parametrize(
    ("layer", "products", "convolutions", "rounded"),
    [
        (nn.Linear(1, 1), "ieee", "tf32", False),
        (nn.Linear(1, 1), "tf32", "ieee", True),
        (nn.Conv2d(1, 1, 1), "ieee", "tf32", True),
        (nn.Conv2d(1, 1, 1), "ieee", "ieee", False),
    ],
)
def test_tf32_counts_as_half_precision(layer, products, convolutions, rounded):
    class OnGpu(Engine):
        devices = (GPU,)

    def dtypes():  # In a process of its own, since torch remembers that these were set.
        torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision = products, convolutions
        return OnGpu(layer, Communicator(), None).dtypes, Engine(layer, Communicator(), None).dtypes

    [(on_gpu, on_host)] = ranks.run(1, dtypes)
    assert (torch.float16 in on_gpu) == rounded and torch.float16 not in on_host


def carriers():
    found = []
    for backend in ("cuda:gloo", "cpu:gloo", "cpu:gloo,cuda:gloo"):
        comm = Communicator()
        comm.model_device, comm._backend = GPU, backend
        found.append((comm.comm_device(HOST), comm.comm_device(GPU)))
    return found


def test_a_tensor_that_the_back_end_cannot_carry_travels_on_the_device_of_the_model():
    assert ranks.run(2, carriers) == [[(GPU, GPU), (HOST, HOST), (HOST, GPU)]] * 2


def test_optimizer_state_is_loaded_beside_its_parameter_when_that_is_offloaded():
    first = strategy_of(nn.Linear(3, 2), optimizer="adafactor")
    second = strategy_of(copy.deepcopy(first.module), optimizer="adafactor")
    first.module(torch.ones(3)).sum().backward()
    first.optimizer.step()
    tensors, values = first.state()
    shapes = {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}
    second.device = torch.device("meta")
    second.load_state(Stored(shapes, values, lambda wanted: [wanted[name].copy_(tensors[name]) for name in wanted]))
    torch.testing.assert_close(second.state()[0], tensors)
