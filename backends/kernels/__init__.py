"""All Triton code. Only `launch`, `configs` and `tuned` can be imported without Triton.

Each op is a class that is set up once for its operands' layouts, and then called with tensors of
any number of rows. The sizes are:

    M  rows, sorted by group     K  inputs      E  groups (experts)
    T  tokens                    N  outputs     R  LoRA rank

`offs[e]` is the row at which group `e` ends. `xa` is LoRA's `scale * x @ A`. With `K_LAST`, a
weight is stored `[E,N,K]` instead of `[E,K,N]`. A kernel's argument is a pointer (`*_ptr`), or
without that suffix either a pointer or a TMA descriptor.
"""
