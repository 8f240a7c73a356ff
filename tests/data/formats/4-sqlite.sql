-- A dump of revision 4: that of revision 3, migrated. Never edit it.
BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL,
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('4');
CREATE TABLE api_keys (
	id TEXT NOT NULL, 
	sequence BIGINT NOT NULL, 
	created_at BIGINT NOT NULL, 
	tenant TEXT NOT NULL, 
	account TEXT NOT NULL, 
	name TEXT NOT NULL, 
	digest TEXT NOT NULL, 
	last_characters TEXT NOT NULL, 
	limits TEXT NOT NULL, 
	expires_at BIGINT, 
	revoked_at BIGINT, 
	PRIMARY KEY (id)
);
INSERT INTO "api_keys" VALUES('key_live_ca5895e2484f9ade',4,1798269752,'proj_search_d2b9b3bd820c852c','svc_app_8f59f21d4508ea06','live','e4d255ec814ef45f25da3ab4db2ee266cd58925bc1d694edbf403b708857abb7','live','[{"requests":9,"per":"day"}]',4000000000,NULL);
INSERT INTO "api_keys" VALUES('key_revoked_e70ff208101d877a',5,1798269752,'proj_search_d2b9b3bd820c852c','svc_app_8f59f21d4508ea06','revoked','ba69d5a0ca18e855abced0ea4551c8e058e8d807aabb3a121ad1ea9e1a44fc61','oked','[]',NULL,1798269752);
CREATE TABLE audit_log (
	sequence BIGINT NOT NULL, 
	effective_at BIGINT NOT NULL, 
	id TEXT NOT NULL, 
	type TEXT NOT NULL, 
	tenant TEXT NOT NULL, 
	tenant_name TEXT NOT NULL, 
	resource TEXT NOT NULL, 
	address TEXT NOT NULL, 
	details TEXT NOT NULL, 
	PRIMARY KEY (sequence)
);
INSERT INTO "audit_log" VALUES(1,1798269752,'audit_log-6403ab8502fa7dae29b87ee2','project.created','proj_search_d2b9b3bd820c852c','search','proj_search_d2b9b3bd820c852c','127.0.0.1','{"data":{"name":"search","title":"search","labels":{"unit":"7"},"priority":2,"limits":[{"spend":"12.5","per":"month"}],"models":["m"],"deniedModels":[],"suspended":false,"providers":[]}}');
INSERT INTO "audit_log" VALUES(2,1798269752,'audit_log-872e3c015f8bfb38cf31968b','service_account.created','proj_search_d2b9b3bd820c852c','search','svc_app_8f59f21d4508ea06','127.0.0.1','{"data":{"name":"app","role":"member"}}');
INSERT INTO "audit_log" VALUES(3,1798269752,'audit_log-6cde8cdcac130cf5d60bdeba','api_key.created','proj_search_d2b9b3bd820c852c','search','key_live_ca5895e2484f9ade','127.0.0.1','{"data":{"name":"live","service_account_id":"svc_app_8f59f21d4508ea06","limits":[{"requests":9,"per":"day"}],"expires_at":4000000000}}');
INSERT INTO "audit_log" VALUES(4,1798269752,'audit_log-a7495f61b687fa36bd6d251e','api_key.created','proj_search_d2b9b3bd820c852c','search','key_revoked_e70ff208101d877a','127.0.0.1','{"data":{"name":"revoked","service_account_id":"svc_app_8f59f21d4508ea06","limits":[],"expires_at":null}}');
INSERT INTO "audit_log" VALUES(5,1798269752,'audit_log-661681f8658942f5625919cd','api_key.deleted','proj_search_d2b9b3bd820c852c','search','key_revoked_e70ff208101d877a','127.0.0.1','{}');
CREATE TABLE batch_lines (
	batch_id TEXT NOT NULL,
	number INTEGER NOT NULL,
	state TEXT NOT NULL,
	sort_key BLOB NOT NULL,
	custom_id BLOB NOT NULL,
	size INTEGER NOT NULL,
	data BLOB NOT NULL,
	PRIMARY KEY (batch_id, number)
);
INSERT INTO "batch_lines" VALUES('batch_18f465a39f05784380fefd3f9f51eb5c',1,'output',X'E101F26862FA00000001',X'226122',220,X'7B226964223A2262617463685F7265715F656562643366336331626436623630633566323038313362222C22637573746F6D5F6964223A2261222C226C696E65223A312C22726573706F6E7365223A7B227374617475735F636F6465223A3230302C22726571756573745F6964223A227265715F393665663339393766343435373335333934633739313032222C22626F6479223A7B227573616765223A207B2270726F6D70745F746F6B656E73223A20352C2022636F6D706C6574696F6E5F746F6B656E73223A20327D7D7D2C226572726F72223A6E756C6C7D0A');
INSERT INTO "batch_lines" VALUES('batch_18f465a39f05784380fefd3f9f51eb5c',2,'error',X'00000002',X'6E756C6C',202,X'7B226964223A2262617463685F7265715F613732643332643162393165396232343865633664393063222C22637573746F6D5F6964223A6E756C6C2C226C696E65223A322C22726573706F6E7365223A6E756C6C2C226572726F72223A7B22636F6465223A22696E76616C69645F6A736F6E222C226D657373616765223A22546865206C696E652063616E6E6F7420626520726561642061732061204A534F4E206F626A6563743A206974206973206E6F7420616E206F626A6563742E222C226C696E65223A327D7D0A');
INSERT INTO "batch_lines" VALUES('batch_18f465a3c3054609e65e8a34e6821abe',1,'output',X'E101F268DD3700000001',X'22717569636B22',224,X'7B226964223A2262617463685F7265715F383136346135623839383530653636313532396436353065222C22637573746F6D5F6964223A22717569636B222C226C696E65223A312C22726573706F6E7365223A7B227374617475735F636F6465223A3230302C22726571756573745F6964223A227265715F336132396234323563656536643639356262633631386135222C22626F6479223A7B227573616765223A207B2270726F6D70745F746F6B656E73223A20352C2022636F6D706C6574696F6E5F746F6B656E73223A20327D7D7D2C226572726F72223A6E756C6C7D0A');
INSERT INTO "batch_lines" VALUES('batch_18f465a3c3054609e65e8a34e6821abe',2,'pending',X'E101F2688B6A00000002',X'22736C6F7722',65,X'7B226D6F64656C223A20226D222C20226D65737361676573223A205B7B22726F6C65223A202275736572222C2022636F6E74656E74223A2022736C6F77227D5D7D');
CREATE TABLE batches (
	id TEXT NOT NULL,
	tenant TEXT NOT NULL,
	key_name TEXT NOT NULL,
	endpoint TEXT NOT NULL,
	status TEXT NOT NULL,
	input_file_id TEXT NOT NULL,
	"deferred" BOOLEAN NOT NULL,
	metadata TEXT,
	errors TEXT,
	output_file_id TEXT,
	error_file_id TEXT,
	owner TEXT,
	input_size BIGINT NOT NULL,
	output_size BIGINT NOT NULL,
	error_size BIGINT NOT NULL,
	output_lifetime BIGINT NOT NULL,
	created_at BIGINT NOT NULL,
	leased_until BIGINT NOT NULL,
	total BIGINT NOT NULL,
	completed BIGINT NOT NULL,
	failed BIGINT NOT NULL,
	cancelled BIGINT NOT NULL,
	input_tokens BIGINT NOT NULL,
	cached_input_tokens BIGINT NOT NULL,
	output_tokens BIGINT NOT NULL,
	reasoning_tokens BIGINT NOT NULL,
	expires_at BIGINT,
	in_progress_at BIGINT,
	finalizing_at BIGINT,
	completed_at BIGINT,
	failed_at BIGINT,
	expired_at BIGINT,
	cancelling_at BIGINT,
	cancelled_at BIGINT, model TEXT,
	PRIMARY KEY (id)
);
INSERT INTO "batches" VALUES('batch_18f465a39f05784380fefd3f9f51eb5c','default','','/v1/chat/completions','completed','file-18f465a398d6a57c727559d549e21de6',0,'{"name": "ended"}',NULL,'file-18f465a3b779344bb4c67507ec635122','file-18f465a3b8937197591f7d3e8ca957e4',NULL,142,220,202,2592000,4953933904,0,2,1,1,0,5,0,2,0,4954020304,4953933904,4953933904,4953933905,NULL,NULL,NULL,NULL,NULL);
INSERT INTO "batches" VALUES('batch_18f465a3c3054609e65e8a34e6821abe','default','','/v1/chat/completions','in_progress','file-18f465a3c074268ccefec690895403b1',0,'{"name": "half done"}',NULL,NULL,NULL,NULL,294,224,0,2592000,4953933905,0,2,1,0,0,5,0,2,0,4954020305,4953933905,NULL,NULL,NULL,NULL,NULL,NULL,NULL);
CREATE TABLE compatibility (
	oldest_revision INTEGER NOT NULL
);
INSERT INTO "compatibility" VALUES(1);
CREATE TABLE file_chunks (
	file_id TEXT NOT NULL,
	position BIGINT NOT NULL,
	data BLOB NOT NULL,
	PRIMARY KEY (file_id, position)
);
INSERT INTO "file_chunks" VALUES('file-18f465a398d6a57c727559d549e21de6',0,X'7B22637573746F6D5F6964223A202261222C20226D6574686F64223A2022504F5354222C202275726C223A20222F76312F636861742F636F6D706C6574696F6E73222C2022626F6479223A207B226D6F64656C223A20226D222C20226D65737361676573223A205B7B22726F6C65223A202275736572222C2022636F6E74656E74223A202261227D5D7D7D0A370A');
INSERT INTO "file_chunks" VALUES('file-18f465a3c074268ccefec690895403b1',0,X'7B22637573746F6D5F6964223A2022717569636B222C20226D6574686F64223A2022504F5354222C202275726C223A20222F76312F636861742F636F6D706C6574696F6E73222C2022626F6479223A207B226D6F64656C223A20226D222C20226D65737361676573223A205B7B22726F6C65223A202275736572222C2022636F6E74656E74223A2022717569636B227D5D7D7D0A7B22637573746F6D5F6964223A2022736C6F77222C20226D6574686F64223A2022504F5354222C202275726C223A20222F76312F636861742F636F6D706C6574696F6E73222C2022626F6479223A207B226D6F64656C223A20226D222C20226D65737361676573223A205B7B22726F6C65223A202275736572222C2022636F6E74656E74223A2022736C6F77227D5D7D7D0A');
CREATE TABLE files (
	id TEXT NOT NULL,
	tenant TEXT NOT NULL,
	filename TEXT NOT NULL,
	purpose TEXT NOT NULL,
	size BIGINT NOT NULL,
	created_at BIGINT NOT NULL,
	expires_at BIGINT,
	visible BOOLEAN NOT NULL,
	batch_id TEXT,
	line_state TEXT,
	PRIMARY KEY (id)
);
INSERT INTO "files" VALUES('file-18f465a398d6a57c727559d549e21de6','default','input.jsonl','batch',142,4953933904,4956525904,1,NULL,NULL);
INSERT INTO "files" VALUES('file-18f465a3b779344bb4c67507ec635122','default','batch_18f465a39f05784380fefd3f9f51eb5c_output.jsonl','batch_output',220,4953933905,4956525905,1,'batch_18f465a39f05784380fefd3f9f51eb5c','output');
INSERT INTO "files" VALUES('file-18f465a3b8937197591f7d3e8ca957e4','default','batch_18f465a39f05784380fefd3f9f51eb5c_error.jsonl','batch_output',202,4953933905,4956525905,1,'batch_18f465a39f05784380fefd3f9f51eb5c','error');
INSERT INTO "files" VALUES('file-18f465a3c074268ccefec690895403b1','default','input.jsonl','batch',294,4953933905,4956525905,1,NULL,NULL);
CREATE TABLE key_use (
	tenant TEXT NOT NULL, 
	key_id TEXT NOT NULL, 
	used_at BIGINT NOT NULL, 
	PRIMARY KEY (tenant, key_id)
);
INSERT INTO "key_use" VALUES('proj_search_d2b9b3bd820c852c','key_live_ca5895e2484f9ade',1798269752);
CREATE TABLE service_accounts (
	id TEXT NOT NULL, 
	sequence BIGINT NOT NULL, 
	created_at BIGINT NOT NULL, 
	tenant TEXT NOT NULL, 
	name TEXT NOT NULL, 
	role TEXT NOT NULL, 
	deleted_at BIGINT, 
	PRIMARY KEY (id)
);
INSERT INTO "service_accounts" VALUES('svc_app_8f59f21d4508ea06',4,1798269752,'proj_search_d2b9b3bd820c852c','app','member',NULL);
CREATE TABLE tenants (
	id TEXT NOT NULL, 
	sequence BIGINT NOT NULL, 
	created_at BIGINT NOT NULL, 
	name TEXT NOT NULL, 
	rules TEXT NOT NULL, 
	labels TEXT NOT NULL, 
	archived_at BIGINT, 
	PRIMARY KEY (id)
);
INSERT INTO "tenants" VALUES('proj_search_d2b9b3bd820c852c',4,1798269752,'search','{"priority":2,"limits":[{"spend":"12.5","per":"month"}],"models":["m"]}','{"unit":"7"}',NULL);
CREATE TABLE usage (
	minute BIGINT NOT NULL,
	tenant TEXT NOT NULL,
	key_name TEXT NOT NULL,
	operation TEXT NOT NULL,
	requested_model TEXT NOT NULL,
	model TEXT NOT NULL,
	source TEXT NOT NULL,
	batch BOOLEAN NOT NULL,
	requests BIGINT NOT NULL,
	errors BIGINT NOT NULL,
	input_tokens BIGINT NOT NULL,
	cached_input_tokens BIGINT NOT NULL,
	output_tokens BIGINT NOT NULL,
	reasoning_tokens BIGINT NOT NULL,
	cost BIGINT NOT NULL,
	first_token_micros BIGINT NOT NULL,
	first_tokens BIGINT NOT NULL, audio_seconds BIGINT DEFAULT '0' NOT NULL,
	PRIMARY KEY (minute, tenant, key_name, operation, requested_model, model, source, batch)
);
INSERT INTO "usage" VALUES(4953933900,'default','','chat','m','m','reported',0,1,0,5,0,2,0,9000,0,0,0);
INSERT INTO "usage" VALUES(4953933900,'default','','chat','m','m','reported',1,2,0,10,0,4,0,18000,0,0,0);
CREATE TABLE usage_rollup_mark (
	until BIGINT NOT NULL
);
INSERT INTO "usage_rollup_mark" VALUES(4954003200);
CREATE TABLE usage_rollups (
	period TEXT NOT NULL, 
	start BIGINT NOT NULL, 
	tenant TEXT NOT NULL, 
	key_name TEXT NOT NULL, 
	operation TEXT NOT NULL, 
	requested_model TEXT NOT NULL, 
	model TEXT NOT NULL, 
	source TEXT NOT NULL, 
	batch BOOLEAN NOT NULL, 
	minutes BIGINT NOT NULL, 
	requests BIGINT NOT NULL, 
	errors BIGINT NOT NULL, 
	input_tokens BIGINT NOT NULL, 
	cached_input_tokens BIGINT NOT NULL, 
	output_tokens BIGINT NOT NULL, 
	reasoning_tokens BIGINT NOT NULL, 
	cost BIGINT NOT NULL, 
	first_token_micros BIGINT NOT NULL, 
	first_tokens BIGINT NOT NULL, audio_seconds BIGINT DEFAULT '0' NOT NULL, 
	PRIMARY KEY (period, start, tenant, key_name, operation, requested_model, model, source, batch)
)
 WITHOUT ROWID

;
INSERT INTO "usage_rollups" VALUES('day',4953916800,'default','','chat','m','m','reported',0,1,1,0,5,0,2,0,9000,0,0,0);
INSERT INTO "usage_rollups" VALUES('day',4953916800,'default','','chat','m','m','reported',1,1,2,0,10,0,4,0,18000,0,0,0);
INSERT INTO "usage_rollups" VALUES('month',4951756800,'default','','chat','m','m','reported',0,1,1,0,5,0,2,0,9000,0,0,0);
INSERT INTO "usage_rollups" VALUES('month',4951756800,'default','','chat','m','m','reported',1,1,2,0,10,0,4,0,18000,0,0,0);
CREATE TABLE usage_writers (
	id TEXT NOT NULL,
	sequence BIGINT NOT NULL,
	written_at BIGINT NOT NULL,
	PRIMARY KEY (id)
);
INSERT INTO "usage_writers" VALUES('66327ec0adab2a3f6e96b5fc',1,4953933904);
CREATE INDEX files_by_tenant ON files (tenant, id);
CREATE INDEX files_by_expiry ON files (expires_at);
CREATE INDEX batches_by_tenant ON batches (tenant, id);
CREATE INDEX batches_by_status ON batches (status);
CREATE INDEX batch_lines_in_order ON batch_lines (batch_id, state, sort_key);
CREATE INDEX tenants_by_sequence ON tenants (sequence);
CREATE INDEX service_accounts_by_sequence ON service_accounts (sequence);
CREATE INDEX api_keys_by_sequence ON api_keys (sequence);
CREATE UNIQUE INDEX audit_log_by_id ON audit_log (id);
CREATE INDEX audit_log_by_tenant ON audit_log (tenant, sequence);
CREATE TRIGGER usage_insert_new AFTER insert ON usage
        WHEN new.minute < (SELECT until FROM usage_rollup_mark)
        BEGIN 
            INSERT INTO usage_rollups (period, start, tenant, key_name, operation, requested_model, model, source, batch, minutes, requests, errors, input_tokens, cached_input_tokens, output_tokens, reasoning_tokens, cost, first_token_micros, first_tokens, audio_seconds) VALUES ('day', new.minute / 86400 * 86400, new.tenant, new.key_name, new.operation, new.requested_model, new.model, new.source, new.batch, 1, new.requests, new.errors, new.input_tokens, new.cached_input_tokens, new.output_tokens, new.reasoning_tokens, new.cost, new.first_token_micros, new.first_tokens, new.audio_seconds)
            ON CONFLICT (period, start, tenant, key_name, operation, requested_model, model, source, batch) DO UPDATE SET minutes = usage_rollups.minutes + excluded.minutes, requests = usage_rollups.requests + excluded.requests, errors = usage_rollups.errors + excluded.errors, input_tokens = usage_rollups.input_tokens + excluded.input_tokens, cached_input_tokens = usage_rollups.cached_input_tokens + excluded.cached_input_tokens, output_tokens = usage_rollups.output_tokens + excluded.output_tokens, reasoning_tokens = usage_rollups.reasoning_tokens + excluded.reasoning_tokens, cost = usage_rollups.cost + excluded.cost, first_token_micros = usage_rollups.first_token_micros + excluded.first_token_micros, first_tokens = usage_rollups.first_tokens + excluded.first_tokens, audio_seconds = usage_rollups.audio_seconds + excluded.audio_seconds;
            INSERT INTO usage_rollups (period, start, tenant, key_name, operation, requested_model, model, source, batch, minutes, requests, errors, input_tokens, cached_input_tokens, output_tokens, reasoning_tokens, cost, first_token_micros, first_tokens, audio_seconds) VALUES ('month', CAST(strftime('%s', new.minute, 'unixepoch', 'start of month') AS INTEGER), new.tenant, new.key_name, new.operation, new.requested_model, new.model, new.source, new.batch, 1, new.requests, new.errors, new.input_tokens, new.cached_input_tokens, new.output_tokens, new.reasoning_tokens, new.cost, new.first_token_micros, new.first_tokens, new.audio_seconds)
            ON CONFLICT (period, start, tenant, key_name, operation, requested_model, model, source, batch) DO UPDATE SET minutes = usage_rollups.minutes + excluded.minutes, requests = usage_rollups.requests + excluded.requests, errors = usage_rollups.errors + excluded.errors, input_tokens = usage_rollups.input_tokens + excluded.input_tokens, cached_input_tokens = usage_rollups.cached_input_tokens + excluded.cached_input_tokens, output_tokens = usage_rollups.output_tokens + excluded.output_tokens, reasoning_tokens = usage_rollups.reasoning_tokens + excluded.reasoning_tokens, cost = usage_rollups.cost + excluded.cost, first_token_micros = usage_rollups.first_token_micros + excluded.first_token_micros, first_tokens = usage_rollups.first_tokens + excluded.first_tokens, audio_seconds = usage_rollups.audio_seconds + excluded.audio_seconds; END;
CREATE TRIGGER usage_update_old AFTER update ON usage
        WHEN old.minute < (SELECT until FROM usage_rollup_mark)
        BEGIN 
            INSERT INTO usage_rollups (period, start, tenant, key_name, operation, requested_model, model, source, batch, minutes, requests, errors, input_tokens, cached_input_tokens, output_tokens, reasoning_tokens, cost, first_token_micros, first_tokens, audio_seconds) VALUES ('day', old.minute / 86400 * 86400, old.tenant, old.key_name, old.operation, old.requested_model, old.model, old.source, old.batch, -1, -old.requests, -old.errors, -old.input_tokens, -old.cached_input_tokens, -old.output_tokens, -old.reasoning_tokens, -old.cost, -old.first_token_micros, -old.first_tokens, -old.audio_seconds)
            ON CONFLICT (period, start, tenant, key_name, operation, requested_model, model, source, batch) DO UPDATE SET minutes = usage_rollups.minutes + excluded.minutes, requests = usage_rollups.requests + excluded.requests, errors = usage_rollups.errors + excluded.errors, input_tokens = usage_rollups.input_tokens + excluded.input_tokens, cached_input_tokens = usage_rollups.cached_input_tokens + excluded.cached_input_tokens, output_tokens = usage_rollups.output_tokens + excluded.output_tokens, reasoning_tokens = usage_rollups.reasoning_tokens + excluded.reasoning_tokens, cost = usage_rollups.cost + excluded.cost, first_token_micros = usage_rollups.first_token_micros + excluded.first_token_micros, first_tokens = usage_rollups.first_tokens + excluded.first_tokens, audio_seconds = usage_rollups.audio_seconds + excluded.audio_seconds;
            DELETE FROM usage_rollups WHERE (period, start, tenant, key_name, operation, requested_model, model, source, batch) = ('day', old.minute / 86400 * 86400, old.tenant, old.key_name, old.operation, old.requested_model, old.model, old.source, old.batch) AND minutes = 0;
            INSERT INTO usage_rollups (period, start, tenant, key_name, operation, requested_model, model, source, batch, minutes, requests, errors, input_tokens, cached_input_tokens, output_tokens, reasoning_tokens, cost, first_token_micros, first_tokens, audio_seconds) VALUES ('month', CAST(strftime('%s', old.minute, 'unixepoch', 'start of month') AS INTEGER), old.tenant, old.key_name, old.operation, old.requested_model, old.model, old.source, old.batch, -1, -old.requests, -old.errors, -old.input_tokens, -old.cached_input_tokens, -old.output_tokens, -old.reasoning_tokens, -old.cost, -old.first_token_micros, -old.first_tokens, -old.audio_seconds)
            ON CONFLICT (period, start, tenant, key_name, operation, requested_model, model, source, batch) DO UPDATE SET minutes = usage_rollups.minutes + excluded.minutes, requests = usage_rollups.requests + excluded.requests, errors = usage_rollups.errors + excluded.errors, input_tokens = usage_rollups.input_tokens + excluded.input_tokens, cached_input_tokens = usage_rollups.cached_input_tokens + excluded.cached_input_tokens, output_tokens = usage_rollups.output_tokens + excluded.output_tokens, reasoning_tokens = usage_rollups.reasoning_tokens + excluded.reasoning_tokens, cost = usage_rollups.cost + excluded.cost, first_token_micros = usage_rollups.first_token_micros + excluded.first_token_micros, first_tokens = usage_rollups.first_tokens + excluded.first_tokens, audio_seconds = usage_rollups.audio_seconds + excluded.audio_seconds;
            DELETE FROM usage_rollups WHERE (period, start, tenant, key_name, operation, requested_model, model, source, batch) = ('month', CAST(strftime('%s', old.minute, 'unixepoch', 'start of month') AS INTEGER), old.tenant, old.key_name, old.operation, old.requested_model, old.model, old.source, old.batch) AND minutes = 0; END;
CREATE TRIGGER usage_update_new AFTER update ON usage
        WHEN new.minute < (SELECT until FROM usage_rollup_mark)
        BEGIN 
            INSERT INTO usage_rollups (period, start, tenant, key_name, operation, requested_model, model, source, batch, minutes, requests, errors, input_tokens, cached_input_tokens, output_tokens, reasoning_tokens, cost, first_token_micros, first_tokens, audio_seconds) VALUES ('day', new.minute / 86400 * 86400, new.tenant, new.key_name, new.operation, new.requested_model, new.model, new.source, new.batch, 1, new.requests, new.errors, new.input_tokens, new.cached_input_tokens, new.output_tokens, new.reasoning_tokens, new.cost, new.first_token_micros, new.first_tokens, new.audio_seconds)
            ON CONFLICT (period, start, tenant, key_name, operation, requested_model, model, source, batch) DO UPDATE SET minutes = usage_rollups.minutes + excluded.minutes, requests = usage_rollups.requests + excluded.requests, errors = usage_rollups.errors + excluded.errors, input_tokens = usage_rollups.input_tokens + excluded.input_tokens, cached_input_tokens = usage_rollups.cached_input_tokens + excluded.cached_input_tokens, output_tokens = usage_rollups.output_tokens + excluded.output_tokens, reasoning_tokens = usage_rollups.reasoning_tokens + excluded.reasoning_tokens, cost = usage_rollups.cost + excluded.cost, first_token_micros = usage_rollups.first_token_micros + excluded.first_token_micros, first_tokens = usage_rollups.first_tokens + excluded.first_tokens, audio_seconds = usage_rollups.audio_seconds + excluded.audio_seconds;
            INSERT INTO usage_rollups (period, start, tenant, key_name, operation, requested_model, model, source, batch, minutes, requests, errors, input_tokens, cached_input_tokens, output_tokens, reasoning_tokens, cost, first_token_micros, first_tokens, audio_seconds) VALUES ('month', CAST(strftime('%s', new.minute, 'unixepoch', 'start of month') AS INTEGER), new.tenant, new.key_name, new.operation, new.requested_model, new.model, new.source, new.batch, 1, new.requests, new.errors, new.input_tokens, new.cached_input_tokens, new.output_tokens, new.reasoning_tokens, new.cost, new.first_token_micros, new.first_tokens, new.audio_seconds)
            ON CONFLICT (period, start, tenant, key_name, operation, requested_model, model, source, batch) DO UPDATE SET minutes = usage_rollups.minutes + excluded.minutes, requests = usage_rollups.requests + excluded.requests, errors = usage_rollups.errors + excluded.errors, input_tokens = usage_rollups.input_tokens + excluded.input_tokens, cached_input_tokens = usage_rollups.cached_input_tokens + excluded.cached_input_tokens, output_tokens = usage_rollups.output_tokens + excluded.output_tokens, reasoning_tokens = usage_rollups.reasoning_tokens + excluded.reasoning_tokens, cost = usage_rollups.cost + excluded.cost, first_token_micros = usage_rollups.first_token_micros + excluded.first_token_micros, first_tokens = usage_rollups.first_tokens + excluded.first_tokens, audio_seconds = usage_rollups.audio_seconds + excluded.audio_seconds; END;
CREATE TRIGGER usage_delete_old AFTER delete ON usage
        WHEN old.minute < (SELECT until FROM usage_rollup_mark)
        BEGIN 
            INSERT INTO usage_rollups (period, start, tenant, key_name, operation, requested_model, model, source, batch, minutes, requests, errors, input_tokens, cached_input_tokens, output_tokens, reasoning_tokens, cost, first_token_micros, first_tokens, audio_seconds) VALUES ('day', old.minute / 86400 * 86400, old.tenant, old.key_name, old.operation, old.requested_model, old.model, old.source, old.batch, -1, -old.requests, -old.errors, -old.input_tokens, -old.cached_input_tokens, -old.output_tokens, -old.reasoning_tokens, -old.cost, -old.first_token_micros, -old.first_tokens, -old.audio_seconds)
            ON CONFLICT (period, start, tenant, key_name, operation, requested_model, model, source, batch) DO UPDATE SET minutes = usage_rollups.minutes + excluded.minutes, requests = usage_rollups.requests + excluded.requests, errors = usage_rollups.errors + excluded.errors, input_tokens = usage_rollups.input_tokens + excluded.input_tokens, cached_input_tokens = usage_rollups.cached_input_tokens + excluded.cached_input_tokens, output_tokens = usage_rollups.output_tokens + excluded.output_tokens, reasoning_tokens = usage_rollups.reasoning_tokens + excluded.reasoning_tokens, cost = usage_rollups.cost + excluded.cost, first_token_micros = usage_rollups.first_token_micros + excluded.first_token_micros, first_tokens = usage_rollups.first_tokens + excluded.first_tokens, audio_seconds = usage_rollups.audio_seconds + excluded.audio_seconds;
            DELETE FROM usage_rollups WHERE (period, start, tenant, key_name, operation, requested_model, model, source, batch) = ('day', old.minute / 86400 * 86400, old.tenant, old.key_name, old.operation, old.requested_model, old.model, old.source, old.batch) AND minutes = 0;
            INSERT INTO usage_rollups (period, start, tenant, key_name, operation, requested_model, model, source, batch, minutes, requests, errors, input_tokens, cached_input_tokens, output_tokens, reasoning_tokens, cost, first_token_micros, first_tokens, audio_seconds) VALUES ('month', CAST(strftime('%s', old.minute, 'unixepoch', 'start of month') AS INTEGER), old.tenant, old.key_name, old.operation, old.requested_model, old.model, old.source, old.batch, -1, -old.requests, -old.errors, -old.input_tokens, -old.cached_input_tokens, -old.output_tokens, -old.reasoning_tokens, -old.cost, -old.first_token_micros, -old.first_tokens, -old.audio_seconds)
            ON CONFLICT (period, start, tenant, key_name, operation, requested_model, model, source, batch) DO UPDATE SET minutes = usage_rollups.minutes + excluded.minutes, requests = usage_rollups.requests + excluded.requests, errors = usage_rollups.errors + excluded.errors, input_tokens = usage_rollups.input_tokens + excluded.input_tokens, cached_input_tokens = usage_rollups.cached_input_tokens + excluded.cached_input_tokens, output_tokens = usage_rollups.output_tokens + excluded.output_tokens, reasoning_tokens = usage_rollups.reasoning_tokens + excluded.reasoning_tokens, cost = usage_rollups.cost + excluded.cost, first_token_micros = usage_rollups.first_token_micros + excluded.first_token_micros, first_tokens = usage_rollups.first_tokens + excluded.first_tokens, audio_seconds = usage_rollups.audio_seconds + excluded.audio_seconds;
            DELETE FROM usage_rollups WHERE (period, start, tenant, key_name, operation, requested_model, model, source, batch) = ('month', CAST(strftime('%s', old.minute, 'unixepoch', 'start of month') AS INTEGER), old.tenant, old.key_name, old.operation, old.requested_model, old.model, old.source, old.batch) AND minutes = 0; END;
COMMIT;
