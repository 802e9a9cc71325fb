"""What a user asks of the engine: its flags, and the footprint that follows from them.

`options.py` declares the flags, and `command_line.py` parses them. `flag_values.py` reads their values, with
`speculation.py`, `media_flags.py` and `adapter_flags.py` for those features, and `gpu_names.py` resolves
`--device`. `vllm_flags.py` has the flags of vLLM that the engine lacks.

`sizing.py` makes a footprint from the flags. `adapter_sizing.py` adds the slots for LoRA adapters, and
`text_only.py` decides whether there is room for a vision tower.
"""
