"""What a GPU's step costs at the shapes of real models: counted without a GPU, and timed on one."""
