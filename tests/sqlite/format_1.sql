-- A dump of a file in format 1. Never edit it: a new format gets a new dump.
BEGIN TRANSACTION;
CREATE TABLE mqkit_channels (name TEXT PRIMARY KEY, shape TEXT NOT NULL);
INSERT INTO "mqkit_channels" VALUES('jobs','a queue');
INSERT INTO "mqkit_channels" VALUES('ledger','an ordered queue of 2 partitions');
CREATE TABLE mqkit_claims (
    scope TEXT NOT NULL,
    key TEXT NOT NULL,
    owner TEXT,
    expires REAL NOT NULL,
    UNIQUE (scope, key)
);
INSERT INTO "mqkit_claims" VALUES('jobs','\xe9',NULL,10000000000.0);
CREATE TABLE mqkit_inlets (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    channel TEXT NOT NULL,
    name TEXT NOT NULL,
    UNIQUE (channel, name)
);
INSERT INTO "mqkit_inlets" VALUES(1,'jobs','');
INSERT INTO "mqkit_inlets" VALUES(2,'ledger','');
CREATE TABLE mqkit_members (id INTEGER PRIMARY KEY, inlet INTEGER NOT NULL, expires REAL NOT NULL);
INSERT INTO "mqkit_members" VALUES(2988161710863213288,1,1700000000.0);
CREATE TABLE mqkit_messages (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    inlet INTEGER NOT NULL,
    holder INTEGER NOT NULL DEFAULT 0,
    shelf INTEGER NOT NULL,
    due REAL NOT NULL,
    redeliveries INTEGER NOT NULL DEFAULT 0,
    fields TEXT NOT NULL,
    body BLOB NOT NULL
);
INSERT INTO "mqkit_messages" VALUES(1,1,2988161710863213288,0,0.0,0,'["k","text/plain",null,{"h":"v"}]',X'31');
INSERT INTO "mqkit_messages" VALUES(2,1,0,-1,10000000000.0,0,'[null,null,null,null]',X'32');
INSERT INTO "mqkit_messages" VALUES(3,1,0,-2,0.0,0,'[null,null,"why",null]',X'33');
INSERT INTO "mqkit_messages" VALUES(4,1,0,-3,0.0,0,'[null,null,null,null]',X'34');
INSERT INTO "mqkit_messages" VALUES(5,2,0,1,0.0,0,'["a",null,null,null]',X'35');
CREATE TABLE mqkit_results (
    scope TEXT NOT NULL,
    key TEXT NOT NULL,
    expires REAL NOT NULL,
    value BLOB NOT NULL,
    UNIQUE (scope, key)
);
INSERT INTO "mqkit_results" VALUES('jobs','\xe9',10000000000.0,X'36');
CREATE TABLE mqkit_schema (version INTEGER NOT NULL);
INSERT INTO "mqkit_schema" VALUES(1);
CREATE INDEX mqkit_messages_place ON mqkit_messages (inlet, holder, shelf, due);
CREATE INDEX mqkit_claims_expiry ON mqkit_claims (expires);
CREATE INDEX mqkit_results_expiry ON mqkit_results (expires)
;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('mqkit_inlets',2);
INSERT INTO "sqlite_sequence" VALUES('mqkit_messages',5);
COMMIT;
