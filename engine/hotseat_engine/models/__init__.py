"""Model families. Specs and family files need no torch, so that a model can be sized without it."""
