"""Builds Hotseat's Pods, and reads their state."""
