"""Helpers that compare an optimized model with its plain copy."""

import copy

import torch

import seer.torch

TOLERANCES = {torch.float64: 1e-9, torch.float32: 3e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}


def step(model, x, **arguments):
    """Return the output, and the gradients of the input and of each parameter."""
    x = x.detach().requires_grad_()
    y = model(x, **arguments)
    rng = torch.Generator(y.device).manual_seed(1)
    grad = torch.randn(y.shape, generator=rng, device=y.device).to(y.dtype)
    inputs = [x, *(item for item in model.parameters() if item.requires_grad)]
    return [y, *torch.autograd.grad(y, inputs, grad)]


def capturable_step(model, x, grad):
    """Return a layer's output and the gradients of its input and weight, with no random numbers."""
    given = x.detach().requires_grad_()
    y = model(given)
    return [y.detach(), *torch.autograd.grad(y, [given, model.weight], grad)]


def assert_close(results, expected, tolerance=None):
    for result, reference in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (reference.shape, reference.dtype)
        error = (result.double() - reference.double()).norm() / reference.double().norm()
        assert error <= (tolerance or TOLERANCES[expected[0].dtype])


def plain_and_optimized(plain, **settings):
    return plain, seer.torch.optimize(copy.deepcopy(plain), **settings)


def seer_engines(model):
    """Return the engine of each pass that seer runs."""
    rows = seer.torch.summary(model).rows
    return {row.problem.pass_: row.candidate for row in rows if row.candidate != "pytorch"}


def reasons(model):
    return " | ".join(row.reason for row in seer.torch.summary(model).rows)
