"""The MoE modules that we know and that do not go through transformers' experts registry."""

REGISTRY_MODULE = "transformers.integrations.moe"
_LLAMA4 = "transformers.models.llama4.modeling_llama4"

# By their forward: whether `gate_up_proj` and `down_proj` are [E, K, N]. All are gated, gate first,
# and have no bias.
IS_TRANSPOSED = {
    f"{_LLAMA4}.Llama4TextExperts.forward": True,
    "liger_kernel.transformers.swiglu.LigerExperts.forward": False,
}
# This layer gives every token to every expert, scaled by a router score that is mostly zero.
SCALES_INPUT = f"{_LLAMA4}.Llama4TextMoe.forward"
LIGER = "liger_kernel."
# The `kernels` package's marks: on a class that it has kernels for, and on a module that runs one.
TAKES_HUB_KERNEL, HUB_KERNEL = "kernel_layer_name", "_kernel_repo"
