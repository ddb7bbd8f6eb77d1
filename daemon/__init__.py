"""The agent, which starts a node's ranks and recovers them, and the coordinator, which controls the job."""
