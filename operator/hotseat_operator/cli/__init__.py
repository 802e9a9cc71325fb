"""The `hotseat` command.

Start with `main`, which lists the commands. Each has a module or a package of its own name, except that
`client` holds those that talk to a running `hotseat up` or a cluster, and `in_cluster` those that the chart
runs. `console`, `tables`, `keys`, `manifests`, `engine_args` and `server_flags` hold the flags and the output
that several share, and `unknown_flags` checks every command line. Slow imports stand inside functions, and
`garbage` holds collections back, so that every command starts quickly.
"""
