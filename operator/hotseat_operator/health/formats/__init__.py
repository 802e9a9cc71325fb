"""A parser for each form of nvidia-smi's output, and for the kernel's log.

Start with `paste`, which runs the others: `table`, `report`, `rows` and `lines`. Each looks for its own form
in any text and skips the rest, so a pasted text may be cut short or hold several forms.
"""
