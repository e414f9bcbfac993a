"""Pure reconcilers: objects in, writes out."""
