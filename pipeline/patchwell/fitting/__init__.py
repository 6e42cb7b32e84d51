"""The largest patch or batch whose training step fits in memory. Only the framework adapters import this."""
