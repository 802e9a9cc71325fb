"""The cluster adapter: kopf handlers, Pods and Services, the Lease store and the node agent."""
