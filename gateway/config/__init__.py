"""Settings, list formats, sources and reload."""
