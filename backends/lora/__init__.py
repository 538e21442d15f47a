"""LoRA on torch's, TE's and transformers' layers, patched in place.

An adapted layer computes `base(x) + scaling * xa @ lora_b.T`, where `xa = dropout(x) @ lora_a.T`.
A "site" is one weight that can take an adapter: a module, or one "part" of it, such as `fc1`.

`apply_lora` (patching.py) resolves targets to sites (targets.py), checks them (obstacles.py),
creates lora_a and lora_b (factors.py) and wraps each layer's `forward`. A call then goes through:

    adapter._adapted_forward    collects an `Update` from each active adapter
    forwards.FORWARDS[kind]     calls the layer's own forward, and around it:
    update.shrink, .expand      computes `xa`, and adds `scaling * xa @ lora_b.T` to the output
    gemm                        those two GEMMs, with their dgrad and wgrad

To support a new kind of layer, describe its weights in sites.py and add its forward to `FORWARDS`.
If it is one framework's, do both in that integration's `Framework` (frameworks.py).
Merging (merging.py) and adapter files (io/) find its weights through `Site`.
"""
