"""Attention by blocks, as in FlashAttention (Dao et al., 2022). No score leaves the cache.

A *head* is one matrix of the stack. Its keys are taken a *block* at a time, and against each block
its queries a *group* at a time. Both have fixed lengths, and each sum adds them in
order, so no result depends on the threads.
"""

from graphdrop.devices.cpu.attention.backward import backward_call
from graphdrop.devices.cpu.attention.forward import forward_call

__all__ = ["backward_call", "forward_call"]
