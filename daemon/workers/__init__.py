"""Starting and ending a node's rank processes."""
