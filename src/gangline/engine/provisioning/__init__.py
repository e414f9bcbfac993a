"""Which gangs ask an autoscaler for nodes, and how they keep the nodes that arrive."""
