"""float32 linear layers through oneDNN.

Torch sends them to MKL, which leaves the widest vector units of many CPUs idle. oneDNN ships
with torch, reads the weights where they lie and computes in float32 too.
"""

import platform
from collections.abc import Iterable

import torch
from torch import Tensor, nn


def plain_cpu_linears(modules: Iterable[nn.Module]) -> list[nn.Linear]:
    """Subclasses, such as quantized layers, keep their own forward."""
    if not torch.backends.mkldnn.is_available() or platform.machine() not in ("x86_64", "AMD64"):
        return []
    return [m for m in modules if type(m) is nn.Linear and type(m.weight) is nn.Parameter]


def fast_linear_forward(linear: nn.Linear, rows: Tensor) -> Tensor:
    weight = linear.weight
    if torch.is_grad_enabled() or not weight.is_cpu or weight.dtype != torch.float32:
        return nn.functional.linear(rows, weight, linear.bias)
    return onednn_product(rows, weight, linear.bias)


def onednn_product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return product
