"""`hotseat bench`: `command` declares its two benchmarks, and `tables` prints their results."""
