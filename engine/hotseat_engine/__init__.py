"""The inference engine: a front that holds requests, and workers that run the model."""
