"""The status of pods, groups, queues and HyperNodes."""
