"""The protocol between a scheduler and HAMi's device plugins, and Volcano's variant of it."""
