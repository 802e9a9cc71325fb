"""The process that clients and the arbiter talk to. It owns no tensors and never touches CUDA.

Start with `replica.py`, which joins the parts. A request comes in through `http/` and `apis/`, is turned into
tokens by `inputs/`, waits in the journal in `requests/`, and goes out as text through `outputs/`. A grant
comes in through `grants/`, and `workers/` keeps the worker processes inside it. `adapters/` loads LoRA
adapters. Before any of that, `prepare.py` finds the devices (`device.py`) and fetches the model.
"""
