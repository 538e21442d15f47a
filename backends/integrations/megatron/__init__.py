"""Megatron Core. Nothing here imports it before one of its modules turns up.

layers.py       its linear layers: how each is split over ranks, and its DDP's hooks
experts.py      `TEGroupedMLP` on the expert block, with LoRA folded in
checkpoints.py  adapters in its `sharded_state_dict`
lora.py         the answers to what LoRA asks of a framework
"""
