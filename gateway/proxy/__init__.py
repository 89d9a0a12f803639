"""The client side, the attempt loop, the relay and the health checks."""
