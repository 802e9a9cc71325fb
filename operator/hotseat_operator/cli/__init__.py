"""The `hotseat` command.

Start with `main`, which declares the commands. Most have a module of their own name. `targets` talks to a
cluster or to `hotseat up` for them, and `console`, `tables`, `keys` and `health_flags` hold the flags and the
output that several share. Slow imports stand inside functions, so that every command starts quickly.
"""
