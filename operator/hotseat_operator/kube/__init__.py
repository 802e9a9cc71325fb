"""The cluster adapter: the operator, the node agent, and what the gateway and the command read."""
