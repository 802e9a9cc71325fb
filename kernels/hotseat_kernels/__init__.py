"""The operations that a model's layers are built from, on three back ends.

Read `interface/` first: it defines each operation. `reference/` has them all in plain torch. `triton/` and
`cpu/` replace those that they can run faster, and `checks/` compares the two at a model's shapes.
"""
