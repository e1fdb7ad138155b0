"""Heads by name: `L12H3` is head 3 of layer 12, both counted from 0."""


def head_name(layer: int, head: int) -> str:
    return f"L{layer}H{head}"
