"""`hotseat up`: `command` reads its flags, `models` its arguments, and `progress` prints what happens."""
