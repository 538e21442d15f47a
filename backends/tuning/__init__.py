"""`compat tune`: finds the fastest tile configs and backends on the GPU at hand.

`workloads` says what to run, and `candidates` what to try. `search` has `workers` do the `trials`,
which run the `steps`, and keeps the winners in the file of `kernels.tuned`.
"""
