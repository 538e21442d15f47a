"""Host time, on sizes so small that nothing else counts: `grouped_mm` and the expert block.

A step is forward and backward. With "new counts", no number of tokens comes twice.
"""

from functools import cache
from itertools import cycle

import torch
from experts import adapted, experts_over, weights_of, with_parameters
from workloads import Shape, host_us, print_header, print_machine, print_row, random

import compat

SHAPE = Shape(experts=8, k=256, n=256, top_k=2, tokens=512)
ROUNDS, REPEATS = 21, 25


def repeated():
    return [SHAPE.tokens] * (ROUNDS * REPEATS)


def new_counts():
    return [SHAPE.tokens + 1 + step for step in range(ROUNDS * REPEATS)]


def stepper(forward, trained, batches):
    """A batch has the arguments, and last the output's gradient."""
    turns = cycle(list(batches))

    def step():
        *inputs, grad = next(turns)
        wanted = [tensor for tensor in inputs if tensor.requires_grad]
        torch.autograd.grad(forward(*inputs), wanted + trained, grad)

    return step


@cache
def buffer(name, width):
    return random(max(new_counts()), width)


def rows_of(name, rows, width):
    """Every batch is at one address, as the caching allocator mostly has it in training."""
    return buffer(name, width)[:rows].detach()


def sorted_batch(rows):
    offs = torch.linspace(0, rows, SHAPE.experts + 1, device="cuda")[1:].int()
    return rows_of("x", rows, SHAPE.k).requires_grad_(), offs, rows_of("grad", rows, SHAPE.n)


def routed_batch(tokens):
    weights, ids = random(tokens, SHAPE.experts).softmax(1).topk(SHAPE.top_k)
    x, grad = rows_of("x", tokens, SHAPE.k).requires_grad_(), rows_of("grad", tokens, SHAPE.k)
    return x, ids, weights.requires_grad_(), grad


def grouped_mm():
    weight = random(SHAPE.experts, SHAPE.k, SHAPE.n).requires_grad_()

    def step(function, counts):
        return stepper(
            lambda x, offs: function(x, weight, offs), [weight], map(sorted_batch, counts)
        )

    return {
        "peer": step(torch._grouped_mm, repeated()),
        "ours": step(compat.grouped_mm, repeated()),
        "new counts": step(compat.grouped_mm, new_counts()),
    }


def block(has_lora):
    weights = weights_of(SHAPE)
    ours = adapted(weights) if has_lora else experts_over(weights, True)
    compat.use_experts(ours)

    def step(module, counts):
        return stepper(*with_parameters(module), map(routed_batch, counts))

    return {
        "peer": step(experts_over(weights, True), repeated()),
        "ours": step(ours, repeated()),
        "new counts": step(ours, new_counts()),
    }


def one_token():
    theirs, ours = (experts_over(weights_of(SHAPE), False) for _ in range(2))
    theirs.config._experts_implementation = "batched_mm"
    compat.use_experts(ours)
    *inputs, _ = routed_batch(1)
    run = torch.no_grad()(lambda module: module(*inputs))
    return {"peer": lambda: run(theirs), "ours": lambda: run(ours)}


def main():
    print_machine()
    print_header("µs", "Peer", "Ours", "Against the peer", "New counts, against repeated")
    for label, steps in {
        "`grouped_mm`, beside torch's": grouped_mm(),
        "The block, beside transformers' `grouped_mm`": block(has_lora=False),
        "The block with LoRA, beside the same without": block(has_lora=True),
        "One token under `no_grad`, beside `batched_mm`": one_token(),
    }.items():
        peer, ours, *new = host_us(steps, ROUNDS, REPEATS).values()
        new = f"{new[0] / ours:.2f}x" if new else ""
        print_row(label, round(peer), round(ours), f"{ours / peer:.2f}x", new)


if __name__ == "__main__":
    main()
