"""The constraints and scores that decide where a pod may go."""
