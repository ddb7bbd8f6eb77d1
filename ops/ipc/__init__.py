"""How an agent and its ranks talk: messages, and progress in shared memory."""
