"""Gives one model the replicas that its spec asks for.

`rollout` reads `replica_facts`, and has a `starter` for the present revision and one for the `fallback`. A
starter has a `sizer` and a `placer`. `adapters` tells the running replicas what to load.
"""
