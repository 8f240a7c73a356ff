-- A dump of revision 4: that of revision 3, migrated. Never edit it.
CREATE FUNCTION public.clear_usage_rollups() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
    BEGIN
        DELETE FROM usage_rollups;
        RETURN NULL;
    END $$;
CREATE FUNCTION public.correct_usage_rollups() RETURNS trigger
    LANGUAGE plpgsql
    AS $$
    DECLARE mark bigint;
    BEGIN
        IF current_setting('transaction_isolation') = 'read committed' THEN
            PERFORM pg_advisory_xact_lock_shared(125822885983600);
            SELECT until INTO mark FROM usage_rollup_mark;
        ELSE
            SELECT until INTO mark FROM usage_rollup_mark FOR SHARE;
        END IF;
        IF least(old.minute, new.minute) < mark THEN
            PERFORM pg_advisory_xact_lock(125822885983601);
            IF new.minute < mark THEN 
            INSERT INTO usage_rollups (period, start, tenant, key_name, operation, requested_model, model, source, batch, minutes, requests, errors, input_tokens, cached_input_tokens, output_tokens, reasoning_tokens, cost, first_token_micros, first_tokens, audio_seconds) VALUES ('day', new.minute / 86400 * 86400, new.tenant, new.key_name, new.operation, new.requested_model, new.model, new.source, new.batch, 1, new.requests, new.errors, new.input_tokens, new.cached_input_tokens, new.output_tokens, new.reasoning_tokens, new.cost, new.first_token_micros, new.first_tokens, new.audio_seconds)
            ON CONFLICT (period, start, tenant, key_name, operation, requested_model, model, source, batch) DO UPDATE SET minutes = usage_rollups.minutes + excluded.minutes, requests = usage_rollups.requests + excluded.requests, errors = usage_rollups.errors + excluded.errors, input_tokens = usage_rollups.input_tokens + excluded.input_tokens, cached_input_tokens = usage_rollups.cached_input_tokens + excluded.cached_input_tokens, output_tokens = usage_rollups.output_tokens + excluded.output_tokens, reasoning_tokens = usage_rollups.reasoning_tokens + excluded.reasoning_tokens, cost = usage_rollups.cost + excluded.cost, first_token_micros = usage_rollups.first_token_micros + excluded.first_token_micros, first_tokens = usage_rollups.first_tokens + excluded.first_tokens, audio_seconds = usage_rollups.audio_seconds + excluded.audio_seconds;
            INSERT INTO usage_rollups (period, start, tenant, key_name, operation, requested_model, model, source, batch, minutes, requests, errors, input_tokens, cached_input_tokens, output_tokens, reasoning_tokens, cost, first_token_micros, first_tokens, audio_seconds) VALUES ('month', CAST(extract(epoch FROM date_trunc('month', to_timestamp(new.minute) AT TIME ZONE 'UTC')) AS bigint), new.tenant, new.key_name, new.operation, new.requested_model, new.model, new.source, new.batch, 1, new.requests, new.errors, new.input_tokens, new.cached_input_tokens, new.output_tokens, new.reasoning_tokens, new.cost, new.first_token_micros, new.first_tokens, new.audio_seconds)
            ON CONFLICT (period, start, tenant, key_name, operation, requested_model, model, source, batch) DO UPDATE SET minutes = usage_rollups.minutes + excluded.minutes, requests = usage_rollups.requests + excluded.requests, errors = usage_rollups.errors + excluded.errors, input_tokens = usage_rollups.input_tokens + excluded.input_tokens, cached_input_tokens = usage_rollups.cached_input_tokens + excluded.cached_input_tokens, output_tokens = usage_rollups.output_tokens + excluded.output_tokens, reasoning_tokens = usage_rollups.reasoning_tokens + excluded.reasoning_tokens, cost = usage_rollups.cost + excluded.cost, first_token_micros = usage_rollups.first_token_micros + excluded.first_token_micros, first_tokens = usage_rollups.first_tokens + excluded.first_tokens, audio_seconds = usage_rollups.audio_seconds + excluded.audio_seconds; END IF;
            IF old.minute < mark THEN 
            INSERT INTO usage_rollups (period, start, tenant, key_name, operation, requested_model, model, source, batch, minutes, requests, errors, input_tokens, cached_input_tokens, output_tokens, reasoning_tokens, cost, first_token_micros, first_tokens, audio_seconds) VALUES ('day', old.minute / 86400 * 86400, old.tenant, old.key_name, old.operation, old.requested_model, old.model, old.source, old.batch, -1, -old.requests, -old.errors, -old.input_tokens, -old.cached_input_tokens, -old.output_tokens, -old.reasoning_tokens, -old.cost, -old.first_token_micros, -old.first_tokens, -old.audio_seconds)
            ON CONFLICT (period, start, tenant, key_name, operation, requested_model, model, source, batch) DO UPDATE SET minutes = usage_rollups.minutes + excluded.minutes, requests = usage_rollups.requests + excluded.requests, errors = usage_rollups.errors + excluded.errors, input_tokens = usage_rollups.input_tokens + excluded.input_tokens, cached_input_tokens = usage_rollups.cached_input_tokens + excluded.cached_input_tokens, output_tokens = usage_rollups.output_tokens + excluded.output_tokens, reasoning_tokens = usage_rollups.reasoning_tokens + excluded.reasoning_tokens, cost = usage_rollups.cost + excluded.cost, first_token_micros = usage_rollups.first_token_micros + excluded.first_token_micros, first_tokens = usage_rollups.first_tokens + excluded.first_tokens, audio_seconds = usage_rollups.audio_seconds + excluded.audio_seconds;
            DELETE FROM usage_rollups WHERE (period, start, tenant, key_name, operation, requested_model, model, source, batch) = ('day', old.minute / 86400 * 86400, old.tenant, old.key_name, old.operation, old.requested_model, old.model, old.source, old.batch) AND minutes = 0;
            INSERT INTO usage_rollups (period, start, tenant, key_name, operation, requested_model, model, source, batch, minutes, requests, errors, input_tokens, cached_input_tokens, output_tokens, reasoning_tokens, cost, first_token_micros, first_tokens, audio_seconds) VALUES ('month', CAST(extract(epoch FROM date_trunc('month', to_timestamp(old.minute) AT TIME ZONE 'UTC')) AS bigint), old.tenant, old.key_name, old.operation, old.requested_model, old.model, old.source, old.batch, -1, -old.requests, -old.errors, -old.input_tokens, -old.cached_input_tokens, -old.output_tokens, -old.reasoning_tokens, -old.cost, -old.first_token_micros, -old.first_tokens, -old.audio_seconds)
            ON CONFLICT (period, start, tenant, key_name, operation, requested_model, model, source, batch) DO UPDATE SET minutes = usage_rollups.minutes + excluded.minutes, requests = usage_rollups.requests + excluded.requests, errors = usage_rollups.errors + excluded.errors, input_tokens = usage_rollups.input_tokens + excluded.input_tokens, cached_input_tokens = usage_rollups.cached_input_tokens + excluded.cached_input_tokens, output_tokens = usage_rollups.output_tokens + excluded.output_tokens, reasoning_tokens = usage_rollups.reasoning_tokens + excluded.reasoning_tokens, cost = usage_rollups.cost + excluded.cost, first_token_micros = usage_rollups.first_token_micros + excluded.first_token_micros, first_tokens = usage_rollups.first_tokens + excluded.first_tokens, audio_seconds = usage_rollups.audio_seconds + excluded.audio_seconds;
            DELETE FROM usage_rollups WHERE (period, start, tenant, key_name, operation, requested_model, model, source, batch) = ('month', CAST(extract(epoch FROM date_trunc('month', to_timestamp(old.minute) AT TIME ZONE 'UTC')) AS bigint), old.tenant, old.key_name, old.operation, old.requested_model, old.model, old.source, old.batch) AND minutes = 0; END IF;
        END IF;
        RETURN NULL;
    END $$;
CREATE TABLE public.alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.api_keys (
    id text NOT NULL,
    sequence bigint NOT NULL,
    created_at bigint NOT NULL,
    tenant text NOT NULL,
    account text NOT NULL,
    name text NOT NULL,
    digest text NOT NULL,
    last_characters text NOT NULL,
    limits text NOT NULL,
    expires_at bigint,
    revoked_at bigint
);
CREATE TABLE public.audit_log (
    sequence bigint NOT NULL,
    effective_at bigint NOT NULL,
    id text NOT NULL,
    type text NOT NULL,
    tenant text NOT NULL,
    tenant_name text NOT NULL,
    resource text NOT NULL,
    address text NOT NULL,
    details text NOT NULL
);
CREATE TABLE public.batch_lines (
    batch_id text NOT NULL,
    number integer NOT NULL,
    state text NOT NULL,
    sort_key bytea NOT NULL,
    custom_id bytea NOT NULL,
    size integer NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE public.batches (
    id text NOT NULL,
    tenant text NOT NULL,
    key_name text NOT NULL,
    endpoint text NOT NULL,
    status text NOT NULL,
    input_file_id text NOT NULL,
    deferred boolean NOT NULL,
    metadata text,
    errors text,
    output_file_id text,
    error_file_id text,
    owner text,
    input_size bigint NOT NULL,
    output_size bigint NOT NULL,
    error_size bigint NOT NULL,
    output_lifetime bigint NOT NULL,
    created_at bigint NOT NULL,
    leased_until bigint NOT NULL,
    total bigint NOT NULL,
    completed bigint NOT NULL,
    failed bigint NOT NULL,
    cancelled bigint NOT NULL,
    input_tokens bigint NOT NULL,
    cached_input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    reasoning_tokens bigint NOT NULL,
    expires_at bigint,
    in_progress_at bigint,
    finalizing_at bigint,
    completed_at bigint,
    failed_at bigint,
    expired_at bigint,
    cancelling_at bigint,
    cancelled_at bigint,
    model text
);
CREATE TABLE public.compatibility (
    oldest_revision integer NOT NULL
);
CREATE TABLE public.file_chunks (
    file_id text NOT NULL,
    "position" bigint NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE public.files (
    id text NOT NULL,
    tenant text NOT NULL,
    filename text NOT NULL,
    purpose text NOT NULL,
    size bigint NOT NULL,
    created_at bigint NOT NULL,
    expires_at bigint,
    visible boolean NOT NULL,
    batch_id text,
    line_state text
);
CREATE TABLE public.key_use (
    tenant text NOT NULL,
    key_id text NOT NULL,
    used_at bigint NOT NULL
);
CREATE TABLE public.service_accounts (
    id text NOT NULL,
    sequence bigint NOT NULL,
    created_at bigint NOT NULL,
    tenant text NOT NULL,
    name text NOT NULL,
    role text NOT NULL,
    deleted_at bigint
);
CREATE TABLE public.tenants (
    id text NOT NULL,
    sequence bigint NOT NULL,
    created_at bigint NOT NULL,
    name text NOT NULL,
    rules text NOT NULL,
    labels text NOT NULL,
    archived_at bigint
);
CREATE TABLE public.usage (
    minute bigint NOT NULL,
    tenant text NOT NULL,
    key_name text NOT NULL,
    operation text NOT NULL,
    requested_model text NOT NULL,
    model text NOT NULL,
    source text NOT NULL,
    batch boolean NOT NULL,
    requests bigint NOT NULL,
    errors bigint NOT NULL,
    input_tokens bigint NOT NULL,
    cached_input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    reasoning_tokens bigint NOT NULL,
    cost bigint NOT NULL,
    first_token_micros bigint NOT NULL,
    first_tokens bigint NOT NULL,
    audio_seconds bigint DEFAULT '0'::bigint NOT NULL
);
CREATE TABLE public.usage_rollup_mark (
    until bigint NOT NULL
);
CREATE TABLE public.usage_rollups (
    period text NOT NULL,
    start bigint NOT NULL,
    tenant text NOT NULL,
    key_name text NOT NULL,
    operation text NOT NULL,
    requested_model text NOT NULL,
    model text NOT NULL,
    source text NOT NULL,
    batch boolean NOT NULL,
    minutes bigint NOT NULL,
    requests bigint NOT NULL,
    errors bigint NOT NULL,
    input_tokens bigint NOT NULL,
    cached_input_tokens bigint NOT NULL,
    output_tokens bigint NOT NULL,
    reasoning_tokens bigint NOT NULL,
    cost numeric NOT NULL,
    first_token_micros bigint NOT NULL,
    first_tokens bigint NOT NULL,
    audio_seconds bigint DEFAULT '0'::bigint NOT NULL
);
CREATE TABLE public.usage_writers (
    id text NOT NULL,
    sequence bigint NOT NULL,
    written_at bigint NOT NULL
);
INSERT INTO public.alembic_version VALUES ('4');
INSERT INTO public.api_keys VALUES ('key_live_5a0d17d8c7230b01', 4, 1798269753, 'proj_search_1ce8e7b511c1b315', 'svc_app_1ef6d435bb5d59b2', 'live', 'e4d255ec814ef45f25da3ab4db2ee266cd58925bc1d694edbf403b708857abb7', 'live', '[{"requests":9,"per":"day"}]', 4000000000, NULL);
INSERT INTO public.api_keys VALUES ('key_revoked_ee2be7b0aba3c359', 5, 1798269753, 'proj_search_1ce8e7b511c1b315', 'svc_app_1ef6d435bb5d59b2', 'revoked', 'ba69d5a0ca18e855abced0ea4551c8e058e8d807aabb3a121ad1ea9e1a44fc61', 'oked', '[]', NULL, 1798269753);
INSERT INTO public.audit_log VALUES (1, 1798269753, 'audit_log-52d7d0bec7d78496b17ccb27', 'project.created', 'proj_search_1ce8e7b511c1b315', 'search', 'proj_search_1ce8e7b511c1b315', '127.0.0.1', '{"data":{"name":"search","title":"search","labels":{"unit":"7"},"priority":2,"limits":[{"spend":"12.5","per":"month"}],"models":["m"],"deniedModels":[],"suspended":false,"providers":[]}}');
INSERT INTO public.audit_log VALUES (2, 1798269753, 'audit_log-865ddbcc95ba4bdc5197c8c3', 'service_account.created', 'proj_search_1ce8e7b511c1b315', 'search', 'svc_app_1ef6d435bb5d59b2', '127.0.0.1', '{"data":{"name":"app","role":"member"}}');
INSERT INTO public.audit_log VALUES (3, 1798269753, 'audit_log-bd0a58df85e97d1626ebff1a', 'api_key.created', 'proj_search_1ce8e7b511c1b315', 'search', 'key_live_5a0d17d8c7230b01', '127.0.0.1', '{"data":{"name":"live","service_account_id":"svc_app_1ef6d435bb5d59b2","limits":[{"requests":9,"per":"day"}],"expires_at":4000000000}}');
INSERT INTO public.audit_log VALUES (4, 1798269753, 'audit_log-3a5c5741efb838ce6a7a6fd9', 'api_key.created', 'proj_search_1ce8e7b511c1b315', 'search', 'key_revoked_ee2be7b0aba3c359', '127.0.0.1', '{"data":{"name":"revoked","service_account_id":"svc_app_1ef6d435bb5d59b2","limits":[],"expires_at":null}}');
INSERT INTO public.audit_log VALUES (5, 1798269753, 'audit_log-21e33406c6db45387a104ce9', 'api_key.deleted', 'proj_search_1ce8e7b511c1b315', 'search', 'key_revoked_ee2be7b0aba3c359', '127.0.0.1', '{}');
INSERT INTO public.batch_lines VALUES ('batch_18f465a615b96ce3f7ebf337f89f4848', 2, 'error', '\x00000002', '\x6e756c6c', 202, '\x7b226964223a2262617463685f7265715f303132353565366533373763636362653366626437306339222c22637573746f6d5f6964223a6e756c6c2c226c696e65223a322c22726573706f6e7365223a6e756c6c2c226572726f72223a7b22636f6465223a22696e76616c69645f6a736f6e222c226d657373616765223a22546865206c696e652063616e6e6f7420626520726561642061732061204a534f4e206f626a6563743a206974206973206e6f7420616e206f626a6563742e222c226c696e65223a327d7d0a');
INSERT INTO public.batch_lines VALUES ('batch_18f465a615b96ce3f7ebf337f89f4848', 1, 'output', '\xe101f26862fa00000001', '\x226122', 220, '\x7b226964223a2262617463685f7265715f633663343034646266663031326663623238616165663263222c22637573746f6d5f6964223a2261222c226c696e65223a312c22726573706f6e7365223a7b227374617475735f636f6465223a3230302c22726571756573745f6964223a227265715f363930326630366336333562366136306430636262646137222c22626f6479223a7b227573616765223a207b2270726f6d70745f746f6b656e73223a20352c2022636f6d706c6574696f6e5f746f6b656e73223a20327d7d7d2c226572726f72223a6e756c6c7d0a');
INSERT INTO public.batch_lines VALUES ('batch_18f465a63b2d7a45e385e383acdc1f84', 2, 'pending', '\xe101f2688b6a00000002', '\x22736c6f7722', 65, '\x7b226d6f64656c223a20226d222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a2022736c6f77227d5d7d');
INSERT INTO public.batch_lines VALUES ('batch_18f465a63b2d7a45e385e383acdc1f84', 1, 'output', '\xe101f268dd3700000001', '\x22717569636b22', 224, '\x7b226964223a2262617463685f7265715f356334666464303834383731613932376235653830343939222c22637573746f6d5f6964223a22717569636b222c226c696e65223a312c22726573706f6e7365223a7b227374617475735f636f6465223a3230302c22726571756573745f6964223a227265715f353132353238623931316364366435346264376530633061222c22626f6479223a7b227573616765223a207b2270726f6d70745f746f6b656e73223a20352c2022636f6d706c6574696f6e5f746f6b656e73223a20327d7d7d2c226572726f72223a6e756c6c7d0a');
INSERT INTO public.batches VALUES ('batch_18f465a615b96ce3f7ebf337f89f4848', 'default', '', '/v1/chat/completions', 'completed', 'file-18f465a6102a376bba60de4562e3aa9f', false, '{"name": "ended"}', NULL, 'file-18f465a62ea65062fd95f261e135f7f0', 'file-18f465a62f548f6d7c33f302f1fbb508', NULL, 142, 220, 202, 2592000, 4953933915, 0, 2, 1, 1, 0, 5, 0, 2, 0, 4954020315, 4953933915, 4953933915, 4953933915, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.batches VALUES ('batch_18f465a63b2d7a45e385e383acdc1f84', 'default', '', '/v1/chat/completions', 'in_progress', 'file-18f465a6384506861614c1abb2f0bd2b', false, '{"name": "half done"}', NULL, NULL, NULL, NULL, 294, 224, 0, 2592000, 4953933915, 0, 2, 1, 0, 0, 5, 0, 2, 0, 4954020315, 4953933915, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
INSERT INTO public.compatibility VALUES (1);
INSERT INTO public.file_chunks VALUES ('file-18f465a6102a376bba60de4562e3aa9f', 0, '\x7b22637573746f6d5f6964223a202261222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20226d222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a202261227d5d7d7d0a370a');
INSERT INTO public.file_chunks VALUES ('file-18f465a6384506861614c1abb2f0bd2b', 0, '\x7b22637573746f6d5f6964223a2022717569636b222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20226d222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a2022717569636b227d5d7d7d0a7b22637573746f6d5f6964223a2022736c6f77222c20226d6574686f64223a2022504f5354222c202275726c223a20222f76312f636861742f636f6d706c6574696f6e73222c2022626f6479223a207b226d6f64656c223a20226d222c20226d65737361676573223a205b7b22726f6c65223a202275736572222c2022636f6e74656e74223a2022736c6f77227d5d7d7d0a');
INSERT INTO public.files VALUES ('file-18f465a6102a376bba60de4562e3aa9f', 'default', 'input.jsonl', 'batch', 142, 4953933915, 4956525915, true, NULL, NULL);
INSERT INTO public.files VALUES ('file-18f465a62ea65062fd95f261e135f7f0', 'default', 'batch_18f465a615b96ce3f7ebf337f89f4848_output.jsonl', 'batch_output', 220, 4953933915, 4956525915, true, 'batch_18f465a615b96ce3f7ebf337f89f4848', 'output');
INSERT INTO public.files VALUES ('file-18f465a62f548f6d7c33f302f1fbb508', 'default', 'batch_18f465a615b96ce3f7ebf337f89f4848_error.jsonl', 'batch_output', 202, 4953933915, 4956525915, true, 'batch_18f465a615b96ce3f7ebf337f89f4848', 'error');
INSERT INTO public.files VALUES ('file-18f465a6384506861614c1abb2f0bd2b', 'default', 'input.jsonl', 'batch', 294, 4953933915, 4956525915, true, NULL, NULL);
INSERT INTO public.key_use VALUES ('proj_search_1ce8e7b511c1b315', 'key_live_5a0d17d8c7230b01', 1798269753);
INSERT INTO public.service_accounts VALUES ('svc_app_1ef6d435bb5d59b2', 4, 1798269753, 'proj_search_1ce8e7b511c1b315', 'app', 'member', NULL);
INSERT INTO public.tenants VALUES ('proj_search_1ce8e7b511c1b315', 4, 1798269753, 'search', '{"priority":2,"limits":[{"spend":"12.5","per":"month"}],"models":["m"]}', '{"unit":"7"}', NULL);
INSERT INTO public.usage VALUES (4953933900, 'default', '', 'chat', 'm', 'm', 'reported', false, 1, 0, 5, 0, 2, 0, 9000, 0, 0, 0);
INSERT INTO public.usage VALUES (4953933900, 'default', '', 'chat', 'm', 'm', 'reported', true, 2, 0, 10, 0, 4, 0, 18000, 0, 0, 0);
INSERT INTO public.usage_rollup_mark VALUES (4954003200);
INSERT INTO public.usage_rollups VALUES ('month', 4951756800, 'default', '', 'chat', 'm', 'm', 'reported', false, 1, 1, 0, 5, 0, 2, 0, 9000, 0, 0, 0);
INSERT INTO public.usage_rollups VALUES ('month', 4951756800, 'default', '', 'chat', 'm', 'm', 'reported', true, 1, 2, 0, 10, 0, 4, 0, 18000, 0, 0, 0);
INSERT INTO public.usage_rollups VALUES ('day', 4953916800, 'default', '', 'chat', 'm', 'm', 'reported', false, 1, 1, 0, 5, 0, 2, 0, 9000, 0, 0, 0);
INSERT INTO public.usage_rollups VALUES ('day', 4953916800, 'default', '', 'chat', 'm', 'm', 'reported', true, 1, 2, 0, 10, 0, 4, 0, 18000, 0, 0, 0);
INSERT INTO public.usage_writers VALUES ('44513b83536cb8bda59cf9b5', 1, 4953933915);
ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.api_keys
    ADD CONSTRAINT api_keys_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.audit_log
    ADD CONSTRAINT audit_log_pkey PRIMARY KEY (sequence);
ALTER TABLE ONLY public.batch_lines
    ADD CONSTRAINT batch_lines_pkey PRIMARY KEY (batch_id, number);
ALTER TABLE ONLY public.batches
    ADD CONSTRAINT batches_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.file_chunks
    ADD CONSTRAINT file_chunks_pkey PRIMARY KEY (file_id, "position");
ALTER TABLE ONLY public.files
    ADD CONSTRAINT files_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.key_use
    ADD CONSTRAINT key_use_pkey PRIMARY KEY (tenant, key_id);
ALTER TABLE ONLY public.service_accounts
    ADD CONSTRAINT service_accounts_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.tenants
    ADD CONSTRAINT tenants_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.usage
    ADD CONSTRAINT usage_pkey PRIMARY KEY (minute, tenant, key_name, operation, requested_model, model, source, batch);
ALTER TABLE ONLY public.usage_rollups
    ADD CONSTRAINT usage_rollups_pkey PRIMARY KEY (period, start, tenant, key_name, operation, requested_model, model, source, batch);
ALTER TABLE ONLY public.usage_writers
    ADD CONSTRAINT usage_writers_pkey PRIMARY KEY (id);
CREATE INDEX api_keys_by_sequence ON public.api_keys USING btree (sequence);
CREATE UNIQUE INDEX audit_log_by_id ON public.audit_log USING btree (id);
CREATE INDEX audit_log_by_tenant ON public.audit_log USING btree (tenant, sequence);
CREATE INDEX batch_lines_in_order ON public.batch_lines USING btree (batch_id, state, sort_key);
CREATE INDEX batches_by_status ON public.batches USING btree (status);
CREATE INDEX batches_by_tenant ON public.batches USING btree (tenant, id);
CREATE INDEX files_by_expiry ON public.files USING btree (expires_at);
CREATE INDEX files_by_tenant ON public.files USING btree (tenant, id);
CREATE INDEX service_accounts_by_sequence ON public.service_accounts USING btree (sequence);
CREATE INDEX tenants_by_sequence ON public.tenants USING btree (sequence);
CREATE CONSTRAINT TRIGGER usage_changed AFTER INSERT OR DELETE OR UPDATE ON public.usage DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION public.correct_usage_rollups();
CREATE TRIGGER usage_truncated AFTER TRUNCATE ON public.usage FOR EACH STATEMENT EXECUTE FUNCTION public.clear_usage_rollups();
