"""Every decision the gateway makes. No I/O: the clock and randomness are passed in.

upstream   one of the user's proxies
target     the host and port that a client wants
site       the target's host name, or the `sites:` entry that covers it
account    the username and password that upstreams share
job        one plain request or one tunnel, from the first pick to the last byte
attempt    one try at a job through one upstream
budget     the attempts and the time that a job may spend
stage      how far an attempt got
failure    what went wrong with an attempt
witness    another upstream that reached the same site, so that the site is not at fault
cooldown   a wait before an upstream, an account or an (upstream, site) pair is used again
probe      the one request that tries an upstream when its cooldown ends
gamble     an attempt through an upstream that is not known to work, while others are
session    a client's name for "keep this upstream"
lease      one holder's sole use of an upstream
"""
