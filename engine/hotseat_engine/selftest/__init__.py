"""`hotseat-engine selftest`: checks and times a device with a random model, and downloads nothing."""

from hotseat_engine.selftest.report import selftest

__all__ = ["selftest"]
