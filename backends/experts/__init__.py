"""The MoE expert block, fused or composed, and its hook into transformers."""
