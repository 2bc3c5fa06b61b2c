"""A check of an initialized model that does not use the package."""

import torch


def assert_gradients_flow(model, x):
    """Assert that the output of `model` on `x`, and its first weight's gradient, are of order 1."""
    torch.manual_seed(0)
    output = model(**x) if isinstance(x, dict) else model(x)
    output = output if isinstance(output, torch.Tensor) else output[0]
    assert 0.01 < output.square().mean() < 100
    cotangent = torch.randn(output.shape)
    (output * cotangent).sum().backward()
    weights = (value for name, value in model.named_parameters() if "weight" in name)
    first_weight = next(value for value in weights if value.ndim > 1 and value.grad is not None)
    # This is the RMS change of the output under a random perturbation with the weight's own RMS.
    weight_rms = first_weight.square().mean().sqrt()
    sensitivity = first_weight.grad.to_dense().norm() * weight_rms / cotangent.norm()
    assert 0.03 < sensitivity < 30
