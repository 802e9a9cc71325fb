"""`hotseat up`: `command` reads its flags and starts `local.up`, and `progress` prints what happens."""
