"""Tests on a real Kubernetes, and the harness that starts it."""
