"""Which GPU a replica goes to, and when it moves."""
