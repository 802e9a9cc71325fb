"""Makes a model's chat template serve any conversation, and learns from it how the model replies."""
