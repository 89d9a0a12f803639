-- A state in format 1. Its times are in the year 2100, so that nothing in it has expired.
BEGIN TRANSACTION;
CREATE TABLE facts (
            kind TEXT NOT NULL, key TEXT NOT NULL, body TEXT, expires DOUBLE PRECISION,
            writer TEXT NOT NULL, stamp BIGINT NOT NULL, PRIMARY KEY (kind, key));
INSERT INTO "facts" VALUES('hold','62f8bf1b4cec','{"seat": "b8434340228e", "since": 4102444800.0}',NULL,'w',1);
INSERT INTO "facts" VALUES('health','084cb50ad3b8','{"state": "cooling", "reason": "connect_refused", "stage": "connect", "detail": "refused", "since": 4102444800.0, "until": 4102445100.0, "level": 1, "failed_at_max": 0}',4103049600.0,'w',1);
INSERT INTO "facts" VALUES('import','956579843216','{"scheme": "socks5", "host": "127.0.0.1", "port": 3, "username": "bob", "password": "imported", "pool": "dc"}',NULL,'w',1);
INSERT INTO "facts" VALUES('record','956579843216','{"proven": true, "latency": 0.25, "exit_ip": "127.1.0.1", "successes": 7, "failures": 1, "bytes": 1234}',4103049600.0,'w',1);
INSERT INTO "facts" VALUES('block','956579843216 site.test','{"reason": "target_blocked", "detail": "429", "level": 1, "asked": false, "lifted": false, "since": 4102444800.0, "until": 4102445100.0}',4102452300.0,'w',1);
INSERT INTO "facts" VALUES('pause','1ca28d390b2632d2','{"reason": "proxy_auth", "stage": "handshake", "detail": "407", "since": 4102444800.0, "until": 4102445100.0, "level": 3}',4103049600.0,'w',1);
CREATE TABLE gateways (id TEXT PRIMARY KEY, joined BIGINT NOT NULL, seen DOUBLE PRECISION NOT NULL);
CREATE TABLE leases (
            upstream TEXT PRIMARY KEY, id TEXT UNIQUE, holder TEXT, country TEXT, ttl DOUBLE PRECISION,
            expires DOUBLE PRECISION NOT NULL, stamp BIGINT NOT NULL);
INSERT INTO "leases" VALUES('956579843216','abc123','crawler',NULL,1800.0,4102446600.0,3);
CREATE TABLE pins (
            name TEXT PRIMARY KEY, upstream TEXT, exit TEXT NOT NULL, turn BIGINT NOT NULL, home TEXT,
            strict INTEGER NOT NULL, expires DOUBLE PRECISION NOT NULL, stamp BIGINT NOT NULL);
INSERT INTO "pins" VALUES('shopper','084cb50ad3b8','12345678',1,'site.test',0,4102446660.0,2);
CREATE TABLE rotagate (version INTEGER NOT NULL, salt TEXT NOT NULL, stamp BIGINT NOT NULL);
INSERT INTO "rotagate" VALUES(1,'00112233445566778899aabbccddeeff',9);
CREATE TABLE transitions (
            upstream TEXT NOT NULL, at DOUBLE PRECISION NOT NULL, old TEXT NOT NULL, new TEXT NOT NULL,
            reason TEXT, stage TEXT, detail TEXT);
INSERT INTO "transitions" VALUES('084cb50ad3b8',4102444800.0,'eligible','cooling','connect_refused','connect','refused');
CREATE TABLE usage (
            day INTEGER NOT NULL, pool TEXT NOT NULL, writer TEXT NOT NULL, bytes BIGINT NOT NULL,
            PRIMARY KEY (day, pool, writer));
INSERT INTO "usage" VALUES(47482,'dc','w',1234);
CREATE INDEX facts_stamp ON facts (stamp);
CREATE INDEX pins_stamp ON pins (stamp);
CREATE INDEX pins_upstream ON pins (upstream);
CREATE INDEX leases_stamp ON leases (stamp);
CREATE INDEX transitions_upstream ON transitions (upstream, at);
CREATE INDEX transitions_at ON transitions (at);
COMMIT;
