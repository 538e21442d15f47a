# torchrun --nproc-per-node 8 examples/finetune.py examples/recipes/nemotron-3-nano.yaml
model: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
linear: te
precision: fp8
# Not Mamba's out_proj: its fused kernel reads the weight, and would bypass an adapter.
# up_proj and down_proj name the routed experts' weights and the shared expert's layers.
targets: [in_proj, q_proj, k_proj, v_proj, o_proj, up_proj, down_proj]
rank: 16
data: ../facts.jsonl
learning_rate: 0.0003
