"""What the agent that is the coordinator does for the whole job."""
