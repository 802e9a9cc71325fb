"""What the operator measures of itself."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

OWN = CollectorRegistry()
LEADER = Gauge("hotseat_operator_leader", "1 on the replica that leads", registry=OWN)
QUEUE_DEPTH = Gauge("hotseat_operator_queue_depth", "Objects that wait for a reconcile", registry=OWN)
RECONCILE_ERRORS = Counter("hotseat_operator_reconcile_errors", "Reconciles that failed", registry=OWN)
LEASE_WRITES = Histogram("hotseat_operator_lease_write_seconds", "Writes of a GPU's ledger", registry=OWN)
