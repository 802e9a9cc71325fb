"""Carries out the turns that the policy plans, in the same way in a cluster and on one machine.

Read `ledger` for the invariant, and `arbiter` for one GPU's round: hear, plan, write, send. An arbiter
keeps a `replica_state` for each replica, which draws on `history` and `wake_costs`. `causes` says why a
replica waits. `multi_gpu` orders the writes for a replica that has several GPUs. `fleet` runs all arbiters,
and a `link` to each engine. `platform` has the record of a replica, and what an arbiter needs from a
cluster or a machine.
"""
