# A starting point: rotagate serve --config config/gateway.yaml
# The addresses here and in proxies.txt are placeholders. Put your own in their place.
# Saving either file reloads it. Every key is described in docs/configuration.md.

listen: 127.0.0.1:8899

upstreams:
  - file: proxies.txt                    # relative to this file
  - http://alice:secret@192.0.2.10:8080  # or write an upstream in place

# With a url, each upstream is checked now and then, and its exit IP is recorded.
# health: {url: "https://api.ipify.org", interval: 30m}

# Open HTTPS, so that each request gets its own exit and blocks are seen. Clients must trust `rotagate ca`.
# intercept: true
# sites:
#   "*": {retry_blocked: true}
#   bank.example: {intercept: false}
