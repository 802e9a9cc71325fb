"""Runs the model on a step's chunks, eagerly or as CUDA graphs, and warms that up."""
