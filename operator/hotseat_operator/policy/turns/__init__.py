"""Decides whose turn it is on a GPU, and how many bytes each replica gets. All of it is pure.

A *holder* is a replica that has a turn, and a *waiter* is a busy replica that has none. Read in this order:

1. `turn_input`: one replica, as the policy sees it.
2. `plan`: the phases of a plan for one GPU.
3. `queue`: the order of the waiters, and when each is due.
4. `yielding`: when a holder gives its turn up to a waiter.
5. `memory_plan`: whose bytes a new turn takes.
6. `prefetch`: whose weights are copied in before its turn.
7. `multi_gpu`: the extra pass for replicas that have several GPUs.

`tuning` holds every constant, and `reasons` the explanations that a plan gives.
"""
