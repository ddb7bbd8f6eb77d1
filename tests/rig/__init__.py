"""Real agents, ranks and servers for the tests."""
