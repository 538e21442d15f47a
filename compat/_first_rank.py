"""Has one of the ranks that share some tensors write them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist

from compat._errors import FileFailure


def is_first_rank(groups: Iterable[Any]) -> bool:
    return all(dist.get_rank(group) == 0 for group in groups)


def on_first_rank(groups: Iterable[Any], write: Callable[[], object]) -> None:
    """The others wait to learn how it went."""
    groups = list(dict.fromkeys(groups))
    messages: list[str | None] = [None]
    try:
        if is_first_rank(groups):
            write()
    except BaseException as error:
        messages = [str(error) or repr(error)]
        raise
    finally:
        for group in groups:
            dist.broadcast_object_list(messages, group=group, group_src=0)
    if messages[0]:
        raise FileFailure(messages[0])
