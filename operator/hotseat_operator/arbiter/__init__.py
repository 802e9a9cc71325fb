"""Carries plans out: the ledger, grants and recovery, alike in a cluster and on one machine."""
