"""The replica's LoRA adapters, as the front keeps them.

`registry.py` has the list and each adapter's state. It has `packing.py` turn a checkpoint into the bytes of a
slot, and keeps those in `store.py`, from which workers copy them.
"""
