"""Calls a step's closure again, for an optimizer that takes a second gradient."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn


def repeater(closure: Callable[[], Any], model: nn.Module) -> Callable[[], Any]:
    """Repeats the coming call of the closure, with its dropout, and leaves no trace of that."""
    device = next(model.parameters()).device
    rewind = _random_state(device)

    @contextlib.contextmanager
    def again() -> Iterator[None]:
        grads = {param: param.grad for param in model.parameters()}
        buffers = {buffer: buffer.clone() for buffer in model.buffers()}
        resume = _random_state(device)
        model.zero_grad()
        try:
            rewind()
            with torch.enable_grad():
                closure()
            yield
        finally:
            resume()
            for param, grad in grads.items():
                param.grad = grad
            for buffer, values in buffers.items():
                buffer.detach().copy_(values)

    return again


def _random_state(device: torch.device) -> Callable[[], None]:
    """Returns a function that brings the random generators back to where they are now."""
    on_cpu, module = torch.get_rng_state(), torch.get_device_module(device)
    on_device = None if device.type == "cpu" else module.get_rng_state(device)

    def restore() -> None:
        torch.set_rng_state(on_cpu)
        if on_device is not None:
            module.set_rng_state(on_device, device)

    return restore
