"""All Triton code. Only `launch` and `configs` can be imported without Triton.

Each op is a NamedTuple of its tensors, with their shapes, and a `launch` method. The sizes are:

    M  rows, sorted by group     K  inputs      E  groups (experts)
    T  tokens                    N  outputs     R  LoRA rank

`offs[e]` is the row at which group `e` ends. `xa` is LoRA's `scale * x @ A`. With `K_LAST`, a
weight is stored `[E,N,K]` instead of `[E,K,N]`. A kernel's argument is a pointer (`*_ptr`), a TMA
descriptor (`*_desc`), or without a suffix either one, as its `TMA` flag says.
"""
