"""The MoE expert block. It knows no framework.

    T  tokens     H  hidden size     I  an expert's inner size     E  experts
    M  rows: T * top_k, one for each token and expert that it is routed to     R  LoRA rank

    x [T,H], topk_ids [T,top_k], topk_weights [T,top_k]
      sort by expert    offs [E], and each row's router weight: probs [M]
      permute           [M,H]
      up GEMM           preact [M,2I], or [M,I] if the activation is not gated
      activation        [M,I], times probs
      down GEMM         [M,H]
      unpermute         [T,H], the sum of each token's rows

`api` has the public ops. They and the integrations call `block.run_block`, or `block.run_sorted`
for rows that need no sort, permute or unpermute. `unfused` takes the steps in torch, and
`passes.forward` in our kernels, which `fused` connects to autograd and `torch.compile`.
"""
