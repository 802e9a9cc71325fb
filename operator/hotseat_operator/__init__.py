"""The operator: places models on GPUs and deals out each GPU's memory. Never imports torch."""
