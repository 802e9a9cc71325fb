"""`hotseat simulate`: `command` declares it, `flags` reads its values, and `inputs` its trace and models."""
