"""Writes the CRDs and the reference page from the typed models. `make generate` runs it."""
