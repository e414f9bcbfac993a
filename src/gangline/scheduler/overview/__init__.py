"""One view of the cluster: its jobs, queues and nodes as rows, read from the engine."""
