"""Operating-system processes: peer discovery, stop signals, child processes and their devices.

Every run imports this package, so nothing in it imports JAX.
"""
