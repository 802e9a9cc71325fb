"""The process that clients and the arbiter talk to. It owns no tensors and never touches CUDA.

Start with `replica.py`, which joins the parts. A request comes in through `http/` and `apis/`, is turned into
tokens by `inputs/`, waits in the journal in `requests/`, and goes out as text through `outputs/`. On the way
in, `chat/` renders a chat, `media/` prepares its images, and `tokenizer.py` tokenizes it, with `tekken/` for
Mistral's own format. `meter.py` times each request, and `metrics.py` counts them all.

A grant comes in through `grants/`, and `workers/` keeps the worker processes inside it. `adapters/` loads
LoRA adapters. Before any of that, `prepare.py` finds the devices (`device.py`) and fetches the model, and
`model_files.py` notices if that was overwritten. `state_dir.py` has the engine's folders.
"""
