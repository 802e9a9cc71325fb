"""When a model's replicas start and leave, and what its status says."""
