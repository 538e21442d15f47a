"""What a model's own forward hands its layers, seen through hooks and without `compat`."""

import inspect

import torch

from tests.hf.zoo import WINDOW

TOWERS = ("vision", "visual", "audio", "image")


def layer_list(model):
    lists = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and not any(tower in name for tower in TOWERS)
    }
    return lists[min(lists, key=lambda name: name.count("."))]


def observe(model, **inputs):
    """By index, the arguments of each layer that ran."""
    seen = {}

    def hook_for(index):
        def hook(layer, args, kwargs):
            names = inspect.signature(layer.forward).parameters
            seen[index] = dict(zip(names, args, strict=False)) | kwargs

        return hook

    layers = enumerate(layer_list(model))
    hooks = [layer.register_forward_pre_hook(hook_for(i), with_kwargs=True) for i, layer in layers]
    with torch.no_grad():
        model(**inputs)
    for hook in hooks:
        hook.remove()
    return seen


def masks_among(arguments):
    return {
        k: v for k, v in arguments.items() if "mask" in k and k != "head_mask" and v is not None
    }


def kind_of(arguments):
    masks = torch.utils._pytree.tree_leaves(masks_among(arguments))
    masks = [mask for mask in masks if mask is not None]
    if not masks:
        return "none"
    mask = max(masks, key=lambda tensor: tensor.ndim)
    if mask.ndim == 2:
        return "padding_2d"
    if mask.ndim != 4 or mask.shape[-2] != mask.shape[-1]:
        return "other"
    query = torch.arange(mask.shape[-1])[:, None]
    key = query.T
    patterns = {
        "full": key <= query,
        "sliding": (key <= query) & (query - key < WINDOW),
        "chunked": (key <= query) & (query // WINDOW == key // WINDOW),
    }
    attends = (mask == 0)[0, 0]  # so too in MPT, where True hides
    return next(
        (kind for kind, pattern in patterns.items() if torch.equal(attends, pattern)), "other"
    )
