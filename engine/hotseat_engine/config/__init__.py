"""What a user asks of the engine: its flags, and the footprint that follows from them.

`options.py` has the flags, with `speculation.py` for one that is JSON, and `vllm_flags.py` for those of vLLM
that the engine lacks. `command_line.py` parses them, and `sizing.py` makes a footprint from them.
`gpu_names.py` resolves `--device`. `adapter_flags.py` and `adapter_sizing.py` do both for LoRA adapters.
"""
