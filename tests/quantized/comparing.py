import torch


def same_bytes(first, second):
    pairs = zip(first._packed.tensors, second._packed.tensors, strict=True)
    return all(torch.equal(a.cpu().view(torch.uint8), b.cpu().view(torch.uint8)) for a, b in pairs)
