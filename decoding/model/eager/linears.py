"""Linear layers for the CPU, with weights laid out once for the fastest kernel that the processor has.

Inputs and outputs are fp32 whatever the weights are: a step is bound by reading weights, not activations.
"""

import torch
from torch import Tensor, nn

_FP16_MAX = torch.finfo(torch.float16).max


def pack_linear(linear: nn.Linear) -> nn.Module:
    weight = linear.weight.detach()
    bias = None if linear.bias is None else linear.bias.detach()
    is_x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    if is_x86 and torch.backends.mkldnn.is_available():
        has_bf16 = torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        if weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_bf16):
            return OneDnnLinear(weight, bias)
    if is_x86 and "fbgemm" in torch.backends.quantized.supported_engines and weight.element_size() == 2:
        return HalfLinear(weight, bias) if weight.abs().max() <= _FP16_MAX else linear.float()
    return linear.float()


class _PackedLinear(nn.Module):
    # Some models cast a layer's input to `weight.dtype`.
    weight = torch.empty(0, device="meta")


class OneDnnLinear(_PackedLinear):
    """Multiplies in the weights' own type: bf16 on processors with instructions for it, or fp32."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._dtype = weight.dtype
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        self._bias = bias

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self._dtype)
        num_rows = rows.shape[0]
        # oneDNN compiles a kernel for each shape, so pad longer steps to a multiple of 8 rows.
        if num_rows > 16 and num_rows % 8:
            rows = nn.functional.pad(rows, (0, 0, 0, -num_rows % 8))
        y = torch.ops.mkldnn._linear_pointwise.default(rows, self._weight, self._bias, "none", [], "")
        return y[:num_rows].float().view(*x.shape[:-1], y.shape[-1])


class HalfLinear(_PackedLinear):
    """FBGEMM's kernel, which reads fp16 weights and multiplies in fp32.

    fp16 holds every bf16 value between 2**-17 and 65504 exactly, and smaller ones to within 2**-25.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), None if bias is None else bias.float())

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(x, self._packed)
