"""The error that ends `hotseat up`."""


class CannotStart(Exception):
    """Its message is written for the user."""
