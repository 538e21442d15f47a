"""cuBLAS's split-K fault: a model of it for the CPU, and token counts that provoke the real one."""

import random

import torch

_MM = torch.mm


def _random_counts():
    """Half are just past a whole K block, which is where terms are lost."""
    rng = random.Random(0)
    anywhere = [rng.randint(1024, 40_000) for _ in range(25)]
    return anywhere + [64 * rng.randint(16, 600) + rng.randint(1, 8) for _ in range(25)]


COUNTS = (8193, 11528, 16385, *_random_counts())


def lost_terms(k):
    """The most that any choice of K block and of splits, of 256 terms or more, can lose."""
    losses = [
        k % block
        for block in (32, 64, 128)
        for splits in range(k % block + 1, k // 256 + 1)
        if k // block % splits == 0
    ]
    return max(losses, default=0)


def faulty_mm(a, b, *, out=None):
    kept = a.shape[1] - lost_terms(a.shape[1])
    return _MM(a[:, :kept], b[:kept], out=out)


def pose_as_faulty(monkeypatch):
    """`torch.mm` loses terms, and the library is told so."""
    monkeypatch.setattr(torch, "mm", faulty_mm)
    for module, library in (
        ("split_k", "torch"),
        ("grouped_gemm.third_party", "torch"),
        ("grouped_gemm.blaslt_backend", "te"),
        ("grouped_gemm.cublaslt_grouped_backend", "te"),
        ("te_linear", "te"),
    ):
        monkeypatch.setattr(
            f"compat._backends.{module}.{library}_drops_split_k_tail", lambda gpu: True
        )


def last_row_gradients(multiply, sizes, k, n, *, device="cpu", dtype=torch.float32):
    """The wgrad and the bias's gradient from each group's last row alone. Both should be ones."""
    like = {"device": device, "dtype": dtype}
    offs, x = torch.tensor(sizes).cumsum(0).to(device), torch.ones(sum(sizes) + 3, k, **like)
    weight = torch.ones(len(sizes), k, n, **like, requires_grad=True)
    bias = torch.ones(len(sizes), n, **like, requires_grad=True)
    grad = torch.zeros(len(x), n, **like).index_fill_(0, offs - 1, 1)
    grad[-3:] = torch.nan  # in no group
    gradients = torch.autograd.grad(multiply(x, weight, offs, bias), [weight, bias], grad)
    return torch.cat([gradient.flatten() for gradient in gradients]).float()
