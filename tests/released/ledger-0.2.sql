CREATE SCHEMA seamline;
CREATE TABLE seamline.caching_providers (
    provider text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE seamline.days (
    day bigint NOT NULL,
    key text NOT NULL COLLATE pg_catalog."C",
    team text NOT NULL COLLATE pg_catalog."C",
    provider text NOT NULL COLLATE pg_catalog."C",
    model text NOT NULL COLLATE pg_catalog."C",
    cause text NOT NULL COLLATE pg_catalog."C",
    own bigint NOT NULL,
    requests bigint NOT NULL,
    errors bigint NOT NULL,
    misses bigint NOT NULL,
    input bigint NOT NULL,
    output bigint NOT NULL,
    cache_read bigint NOT NULL,
    cache_write bigint NOT NULL,
    cost bigint NOT NULL,
    lost bigint NOT NULL
);
CREATE TABLE seamline.events (
    day bigint NOT NULL,
    kind text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C",
    detail text NOT NULL COLLATE pg_catalog."C",
    amount bigint NOT NULL
);
CREATE TABLE seamline.requests (
    at bigint NOT NULL,
    id text NOT NULL COLLATE pg_catalog."C",
    session text NOT NULL COLLATE pg_catalog."C",
    agent text NOT NULL COLLATE pg_catalog."C",
    outcome text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    team text NOT NULL COLLATE pg_catalog."C",
    provider text NOT NULL COLLATE pg_catalog."C",
    model text NOT NULL COLLATE pg_catalog."C",
    cause text NOT NULL COLLATE pg_catalog."C",
    requests bigint NOT NULL,
    errors bigint NOT NULL,
    misses bigint NOT NULL,
    input bigint NOT NULL,
    output bigint NOT NULL,
    cache_read bigint NOT NULL,
    cache_write bigint NOT NULL,
    cost bigint NOT NULL,
    lost bigint NOT NULL,
    upstream_id text COLLATE pg_catalog."C",
    other_ids text COLLATE pg_catalog."C",
    entry text COLLATE pg_catalog."C"
);
CREATE TABLE seamline.reservations (
    holder text NOT NULL COLLATE pg_catalog."C",
    expires bigint NOT NULL,
    held text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE seamline.seamline_ledger (
    version bigint NOT NULL
);
CREATE TABLE seamline.sessions (
    session text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    team text NOT NULL COLLATE pg_catalog."C",
    model text NOT NULL COLLATE pg_catalog."C",
    outcome text NOT NULL COLLATE pg_catalog."C",
    status bigint NOT NULL,
    first_at bigint NOT NULL,
    last_at bigint NOT NULL,
    own_cost bigint NOT NULL,
    requests bigint NOT NULL,
    errors bigint NOT NULL,
    misses bigint NOT NULL,
    input bigint NOT NULL,
    output bigint NOT NULL,
    cache_read bigint NOT NULL,
    cache_write bigint NOT NULL,
    cost bigint NOT NULL,
    lost bigint NOT NULL
);
CREATE TABLE seamline.turns (
    thread bigint NOT NULL,
    slot bigint NOT NULL,
    id text NOT NULL COLLATE pg_catalog."C",
    at bigint NOT NULL,
    answered_at bigint NOT NULL,
    cached bigint NOT NULL,
    has_tools bigint NOT NULL,
    size bigint NOT NULL,
    digests bytea NOT NULL
);
CREATE TABLE seamline.writers (
    writer text NOT NULL COLLATE pg_catalog."C",
    batch bigint NOT NULL,
    at bigint NOT NULL
);
INSERT INTO seamline.caching_providers VALUES ('chat');
INSERT INTO seamline.days VALUES (20819, 'ana', 'payments', 'first', 'claude-sonnet-4-6', 'system-changed', 0, 1, 0, 1, 50, 5, 0, 40500, 101400000, 92000000);
INSERT INTO seamline.days VALUES (20819, 'ana', 'payments', 'second', 'claude-sonnet-4-6', '', 0, 1, 0, 0, 50, 5, 0, 0, 150000, 0);
INSERT INTO seamline.days VALUES (20819, 'ana', 'payments', 'first', 'claude-sonnet-4-6', '', 0, 2, 1, 0, 50, 5, 0, 40000, 100150000, 0);
INSERT INTO seamline.days VALUES (20819, '', '', '', '', '', 0, 1, 1, 0, 0, 0, 0, 0, 0, 0);
INSERT INTO seamline.days VALUES (20819, 'bo', 'équipe', 'first', 'claude-sonnet-4-6', '', 1, 1, 0, 0, 50, 5, 0, 0, 150000, 0);
INSERT INTO seamline.days VALUES (20819, 'bo', 'équipe', 'chat', 'gpt-4.1', '', 0, 1, 0, 0, 952, 5, 2048, 0, 2968000, 0);
INSERT INTO seamline.events VALUES (20819, 'failovers', 'first', 'overloaded', 1);
INSERT INTO seamline.requests VALUES (1798775471481780, 'sl_0663fa0d0223b446796e010e', 's-1', '', 'ok', 'ana', 'payments', 'first', 'claude-sonnet-4-6', '', 1, 0, 0, 50, 5, 0, 40000, 100150000, 0, 'req_1', NULL, '{"time":"2027-01-01T03:51:11.481780Z","path":"/v1/messages","key":"ana","model":"claude-sonnet-4-6","lane":"native","provider":"first","status":200,"outcome":"ok","reasons":[],"attempts":[{"provider":"first","model":"claude-sonnet-4-6","purpose":"request","status":200,"requestId":"req_1","ms":5.32,"atMs":28.39}],"overheadMs":0.51,"firstByteMs":33.82,"totalMs":33.92,"usage":[{"provider":"first","model":"claude-sonnet-4-6","role":"executor","counts":{"input":50,"output":5,"cache_write":40000}}],"id":"sl_0663fa0d0223b446796e010e","session":"s-1","team":"payments","clientAddress":"127.0.0.1","userAgent":"sample/1","costUsd":0.10015}');
INSERT INTO seamline.requests VALUES (1798775471571743, 'sl_0663fa0d03831ff9e637e6aa', 's-1', '', 'ok', 'ana', 'payments', 'first', 'claude-sonnet-4-6', 'system-changed', 1, 0, 1, 50, 5, 0, 40500, 101400000, 92000000, 'req_2', NULL, '{"time":"2027-01-01T03:51:11.571743Z","path":"/v1/messages","key":"ana","model":"claude-sonnet-4-6","lane":"native","provider":"first","status":200,"outcome":"ok","reasons":[],"attempts":[{"provider":"first","model":"claude-sonnet-4-6","purpose":"request","status":200,"requestId":"req_2","ms":10.47,"atMs":0.67}],"overheadMs":0.5,"firstByteMs":11.45,"totalMs":11.57,"usage":[{"provider":"first","model":"claude-sonnet-4-6","role":"executor","counts":{"input":50,"output":5,"cache_write":40500}}],"id":"sl_0663fa0d03831ff9e637e6aa","session":"s-1","team":"payments","clientAddress":"127.0.0.1","userAgent":"sample/1","costUsd":0.1014,"cacheMiss":{"cause":"system-changed","by":"client","where":"system.0","lostTokens":40000,"lostUsd":0.092}}');
INSERT INTO seamline.requests VALUES (1798775471634584, 'sl_0663fa0d0478982461e25736', 's-1', 'subagent', 'ok', 'ana', 'payments', 'second', 'claude-sonnet-4-6', '', 1, 0, 0, 50, 5, 0, 0, 150000, 0, 'req_3', 'req_busy', '{"time":"2027-01-01T03:51:11.634584Z","path":"/v1/messages","key":"ana","model":"pair","lane":"translated","provider":"second","status":200,"outcome":"ok","reasons":[],"attempts":[{"provider":"first","model":"claude-sonnet-4-6","purpose":"request","status":529,"requestId":"req_busy","ms":2.02,"atMs":0.81},{"provider":"second","model":"claude-sonnet-4-6","purpose":"request","status":200,"requestId":"req_3","ms":4.88,"atMs":3.29}],"overheadMs":0.61,"firstByteMs":8.24,"totalMs":8.32,"usage":[{"provider":"second","model":"claude-sonnet-4-6","role":"executor","counts":{"input":50,"output":5}}],"id":"sl_0663fa0d0478982461e25736","session":"s-1","agent":"subagent","team":"payments","clientAddress":"127.0.0.1","userAgent":"sample/1","costUsd":0.00015}');
INSERT INTO seamline.requests VALUES (1798775471699139, 'sl_0663fa0d0574c3fed34347d8', 's-1', '', 'upstream-error', 'ana', 'payments', 'first', 'claude-sonnet-4-6', '', 1, 1, 0, 0, 0, 0, 0, 0, 0, 'req_refused', NULL, '{"time":"2027-01-01T03:51:11.699139Z","path":"/v1/messages","key":"ana","model":"claude-sonnet-4-6","lane":"native","provider":"first","status":400,"outcome":"upstream-error","reasons":[],"attempts":[{"provider":"first","model":"claude-sonnet-4-6","purpose":"request","status":400,"requestId":"req_refused","ms":1.02,"atMs":0.65}],"overheadMs":0.49,"firstByteMs":2.45,"totalMs":2.5,"usage":[],"id":"sl_0663fa0d0574c3fed34347d8","session":"s-1","team":"payments","clientAddress":"127.0.0.1","userAgent":"sample/1","costUsd":0.0,"upstreamError":{"type":"invalid_request_error","message":"max_tokens: is too large"}}');
INSERT INTO seamline.requests VALUES (1798775471754172, 'sl_0663fa0d064bbcf745469d09', 's-1', '', 'rejected', '', '', '', '', '', 1, 1, 0, 0, 0, 0, 0, 0, 0, NULL, NULL, '{"time":"2027-01-01T03:51:11.754173Z","path":"/v1/messages","key":null,"model":null,"lane":"other","provider":null,"status":401,"outcome":"rejected","reasons":[],"attempts":[],"overheadMs":null,"firstByteMs":null,"totalMs":0.15,"usage":[],"error":"This proxy needs one of its own client keys, in x-api-key, Authorization: Bearer or seamline-key.","id":"sl_0663fa0d064bbcf745469d09","session":"s-1","clientAddress":"127.0.0.1","userAgent":"sample/1","costUsd":0.0}');
INSERT INTO seamline.requests VALUES (1798775471811071, 'sl_0663fa0d0729ff19d732a797', 's-2', '', 'ok', 'bo', 'équipe', 'first', 'claude-sonnet-4-6', '', 1, 0, 0, 50, 5, 0, 0, 150000, 0, 'req_4', NULL, '{"time":"2027-01-01T03:51:11.811071Z","path":"/v1/messages","key":"bo","model":"claude-sonnet-4-6","lane":"native","provider":"first","status":200,"outcome":"ok","reasons":[],"attempts":[{"provider":"first","model":"claude-sonnet-4-6","purpose":"request","status":200,"requestId":"req_4","ms":7.64,"atMs":0.51}],"overheadMs":0.43,"firstByteMs":8.21,"totalMs":8.25,"usage":[{"provider":"first","model":"claude-sonnet-4-6","role":"executor","counts":{"input":50,"output":5}}],"id":"sl_0663fa0d0729ff19d732a797","session":"s-2","team":"équipe","clientAddress":"127.0.0.1","userAgent":"sample/1","costUsd":0.00015,"ownCredential":true}');
INSERT INTO seamline.requests VALUES (1798775471871044, 'sl_0663fa0d081444fa4544587e', 's-2', '', 'ok', 'bo', 'équipe', 'chat', 'gpt-4.1', '', 1, 0, 0, 952, 5, 2048, 0, 2968000, 0, 'req_5', NULL, '{"time":"2027-01-01T03:51:11.871043Z","path":"/v1/messages","key":"bo","model":"chat/gpt-4.1","lane":"translated","provider":"chat","status":200,"outcome":"ok","reasons":[],"attempts":[{"provider":"chat","model":"gpt-4.1","purpose":"request","status":200,"requestId":"req_5","ms":1.11,"atMs":3.17}],"overheadMs":3.09,"firstByteMs":3.94,"totalMs":4.38,"usage":[{"provider":"chat","model":"gpt-4.1","role":"executor","counts":{"input":952,"output":5,"cache_read":2048}}],"id":"sl_0663fa0d081444fa4544587e","session":"s-2","team":"équipe","clientAddress":"127.0.0.1","userAgent":"sample/1","costUsd":0.002968}');
INSERT INTO seamline.reservations VALUES ('7bfd501d8ff78fd4.0', 1798775482166534, '[[["ana",20819,null],0,49899150000]]');
INSERT INTO seamline.seamline_ledger VALUES (1);
INSERT INTO seamline.sessions VALUES ('s-1', 'ana', 'payments', 'claude-sonnet-4-6', 'upstream-error', 400, 1798775471481780, 1798775471699139, 0, 4, 1, 1, 150, 15, 0, 80500, 201700000, 92000000);
INSERT INTO seamline.sessions VALUES ('s-1', '', '', '', 'rejected', 401, 1798775471754172, 1798775471754172, 0, 1, 1, 0, 0, 0, 0, 0, 0, 0);
INSERT INTO seamline.sessions VALUES ('s-2', 'bo', 'équipe', 'gpt-4.1', 'ok', 200, 1798775471811071, 1798775471871044, 150000, 2, 0, 0, 1002, 10, 2048, 0, 3118000, 0);
INSERT INTO seamline.turns VALUES (-2156605584584614366, 0, 'sl_0663fa0d0223b446796e010e', 1798775471481780, 1798775471515607, 40000, 1, 166, '\x99d3e21232a5a235de22a56669727374cb4072c00000000000c2c2c39095b1636c617564652d736f6e6e65742d342d369492c42101000170b5c3054fb837d9010001ff6405b73dc78d2e0100017169f77c9112e53c93a442617368a452656164a54665746368c416010001f42dfcc30da2cb2241000155118499b04a71f6800090c4212100018d6dffe57d51d3c6110001177dc8bcaa373709610001a9be91619be4152e90c0');
INSERT INTO seamline.turns VALUES (-2156605584584614366, 1, 'sl_0663fa0d03831ff9e637e6aa', 1798775471571743, 1798775471583203, 40500, 1, 177, '\x99d3e21232a5a235de22a56669727374cb4072c00000000000c2c2c39095b1636c617564652d736f6e6e65742d342d369492c42101000170b5c3054fb837d9010001ff6405b73dc78d2e0100017169f77c9112e53c93a442617368a452656164a54665746368c40b010001bbf6fb9e87643a91800090c4372100018d6dffe57d51d3c6110001177dc8bcaa373709210001a9be91619be4152e110001cc8c931fa8cbfd9161000188074671ddb5b20c90c0');
INSERT INTO seamline.turns VALUES (1720765664745835806, 0, 'sl_0663fa0d081444fa4544587e', 1798775471871044, 1798775471874994, 3000, 1, 285, '\x99cf17e163414cdd4d1ea463686174cb4072c00000000000c3c2c39095ac636861742f6770742d342e319492c42101000170b5c3054fb837d9010001ff6405b73dc78d2e0100017169f77c9112e53c93a442617368a452656164a54665746368c416010001f42dfcc30da2cb2241000155118499b04a71f6800090c4212100018d6dffe57d51d3c6110001177dc8bcaa373709610001a9be91619be4152e9095a76770742d342e319492c42101000170b5c3054fb837d9010001ff6405b73dc78d2e0100017169f77c9112e53c93a442617368a452656164a54665746368c416010001f42dfcc30da2cb2241000155118499b04a71f6800090c4212100018d6dffe57d51d3c6110001177dc8bcaa373709610001a9be91619be4152e90');
INSERT INTO seamline.writers VALUES ('afb614453650694a', 3, 1798775471979135);
ALTER TABLE ONLY seamline.caching_providers
    ADD CONSTRAINT caching_providers_pkey PRIMARY KEY (provider);
ALTER TABLE ONLY seamline.days
    ADD CONSTRAINT days_pkey PRIMARY KEY (day, key, team, provider, model, cause, own);
ALTER TABLE ONLY seamline.events
    ADD CONSTRAINT events_pkey PRIMARY KEY (day, kind, name, detail);
ALTER TABLE ONLY seamline.reservations
    ADD CONSTRAINT reservations_pkey PRIMARY KEY (holder);
ALTER TABLE ONLY seamline.sessions
    ADD CONSTRAINT sessions_pkey PRIMARY KEY (session, key);
ALTER TABLE ONLY seamline.turns
    ADD CONSTRAINT turns_pkey PRIMARY KEY (thread, slot);
ALTER TABLE ONLY seamline.writers
    ADD CONSTRAINT writers_pkey PRIMARY KEY (writer);
CREATE INDEX requests_by_session ON seamline.requests USING btree (session, at) WHERE (session <> ''::text);
CREATE INDEX requests_by_time ON seamline.requests USING btree (at, key, outcome);
CREATE INDEX requests_by_upstream_id ON seamline.requests USING btree (upstream_id) WHERE (upstream_id IS NOT NULL);
CREATE INDEX requests_retried ON seamline.requests USING btree (other_ids, at) WHERE (other_ids IS NOT NULL);
CREATE INDEX sessions_by_time ON seamline.sessions USING btree (last_at);
CREATE INDEX turns_by_time ON seamline.turns USING btree (at, size);
