"""The error that ends `hotseat up`, whose message is written for the user."""


class CannotStart(Exception):
    pass
