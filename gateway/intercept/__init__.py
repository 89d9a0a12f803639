"""The certificates with which the gateway opens HTTPS."""
