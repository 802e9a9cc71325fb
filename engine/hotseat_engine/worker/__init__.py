"""The process that holds device memory and runs the model."""
