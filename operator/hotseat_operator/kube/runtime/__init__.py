"""What any Kubernetes controller needs: a client, caches, watches, a work queue and an election."""
