# Cheap datacenter proxies first, and a metered residential endpoint when they have nothing for a site.
# Needs LIST_KEY and GATE_PASSWORD in the environment. The hosts are placeholders.

state: tiers.db

upstreams:
  - {file: proxies.txt, pool: dc}

  # Fetched on a schedule. While the vendor is down, the last good list stays in use.
  - list_url: https://vendor.example/list?key=${LIST_KEY}
    refresh: 10m
    scheme: socks5     # for lines that name none
    pool: dc

  - url: http://gate.example:7000
    username: alice[-country-{country}]-session-{session}  # [...] is dropped when no country is asked for
    password: ${GATE_PASSWORD}
    rotating: true     # one endpoint, many exits
    pool: residential
    tier: 2
    max_connections: 200

pools:
  residential: {price_per_gb: 4.0, daily_limit_gb: 5}

sites:
  shop.example:        # and its subdomains
    min_interval: 2s   # between requests through any one upstream
    max_connections: 2
    block_statuses: [403]
    retry_blocked: true
