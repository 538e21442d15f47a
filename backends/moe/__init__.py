"""The MoE expert block, fused and unfused. It knows no framework."""
