"""Every decision that the gateway makes, with no I/O. Start at `engine.py`.

upstream   one of the user's proxies
target     the host and port that a client wants
site       the target's host name, or the `sites:` entry that covers it
account    the username and password that some upstreams share
job        one request, plain or decrypted, or one tunnel, from the first pick to the last byte
attempt    one try at a job through one upstream
witness    another upstream's attempt that reached the same site, which shows that the site works
cooldown   a wait before an upstream, an account or a block is tried again
block      the cooldown of one upstream on one site
probe      the one attempt that is let through when a cooldown ends
proven     of an upstream: a target has answered through it with something other than an error
standing   the group that an upstream is in for picking, such as ready, new or cooling
strike     one of several failures in a row
carrier    the attempt whose answer the client was given
pin        the upstream that a session keeps. The session is settled once a site has answered through it
exit       the address that a site sees. `attempt.exit` holds the digits that choose one at a vendor
pace       the gap that each exit leaves between its requests to a site, as learned from 429s
sign       something notable about a result: a fault, which may have cost the client its page, or an anomaly
forgiven   of a fault: its upstream's next result was a usual one
distrusted of an upstream: it is cooling for its faults or for a wrong answer, on one site or on all
visitor    one decrypted connection of a client, with what it has shown about its logins
login      a session that no client has named, recognised by a cookie or by `Authorization`
"""
