"""Self-attention, by the native kernel on x86, where torch's own is up to twice as slow."""

import torch
import torch.nn.functional as F
from torch import Tensor

from sgg.ops.cpu_fast.dense import compute_dtype
from sgg.ops.kernels import attention as kernel
from sgg.ops.kernels.launch import has_wide_vectors


def attention(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None, *, is_causal: bool = False
) -> Tensor:
    """Return the attended values of (T, heads, depth) tokens, or of a batch of such.

    A (T,) `bias` is added to the logits of each key.
    """
    if not torch.compiler.is_compiling() and not torch.is_grad_enabled() and not is_causal:
        is_plain = queries.is_cpu and compute_dtype(queries) is torch.float32
        if is_plain and kernel.takes(queries) and has_wide_vectors():
            return kernel.attention(queries, keys, values, bias)
    shape, by_head = queries.shape, (-1, *queries.shape[-3:])
    queries, keys, values = (each.view(by_head).transpose(1, 2) for each in (queries, keys, values))
    mask = None if bias is None else bias[None, None, None]
    attended = F.scaled_dot_product_attention(queries, keys, values, mask, is_causal=is_causal)
    return attended.transpose(1, 2).reshape(shape)
