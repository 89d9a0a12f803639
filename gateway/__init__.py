"""Rotagate: a forward proxy that rotates over upstream proxies and learns which ones work."""
