"""The `hotseat` command.

Start with `main`, which lists the commands. Each has a module or a package of its own name, except that
`client` holds those that talk to a running `hotseat up` or a cluster, and `in_cluster` those that the chart
runs. `console`, `tables`, `keys`, `manifests`, `origins` and `health_flags` hold the flags and the output
that several share. Slow imports stand inside functions, so that every command starts quickly.
"""
