"""Placement, turn-taking and conditions: pure functions, with the clock passed in."""
