# Prometheus alert rules. docs/runbook.md has an entry for each.
# `namespace` and `job` keep installations apart, where the scrape sets them.
groups:
  - name: llm-extproc-envoy
    rules:
      # The sidecar never sees these requests, so only Envoy can count them.
      - alert: ExtprocRequestsBypassed
        expr: sum by (namespace, job) (increase(envoy_http_ext_proc_failure_mode_allowed[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: Envoy let about {{ printf "%.0f" $value }} requests past the sidecar in 5 minutes, unbilled.
          runbook_url: docs/runbook.md#extprocrequestsbypassed

      - alert: ExtprocRequestsFailedClosed
        expr: |
          sum by (namespace, job) (
            increase(envoy_http_ext_proc_streams_failed[5m])
            + increase(envoy_http_ext_proc_message_timeouts[5m])
            - increase(envoy_http_ext_proc_failure_mode_allowed[5m])
          ) > 0.5
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: Envoy is failing requests because the sidecar does not answer it.
          runbook_url: docs/runbook.md#extprocrequestsfailedclosed

      - alert: ExtprocEnvoyNotScraped
        expr: absent(envoy_http_ext_proc_failure_mode_allowed) and on () count(extproc_requests_total)
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Prometheus has no ext_proc statistics from Envoy, so a bypass would go unnoticed.
          runbook_url: docs/runbook.md#extprocenvoynotscraped

      - alert: ExtprocPicksIgnored
        expr: sum by (namespace, job) (increase(extproc_picks_ignored_total[15m])) > 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Envoy keeps sending requests to other pods than the sidecar picks.
          runbook_url: docs/runbook.md#extprocpicksignored

      - alert: ExtprocTrafficUnseen
        expr: min by (namespace, job, pool, endpoint) (avg_over_time(extproc_endpoint_busy_unseen[15m])) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.endpoint }} in the pool {{ $labels.pool }} serves requests that pass no sidecar, unbilled."
          runbook_url: docs/runbook.md#extproctrafficunseen

  - name: llm-extproc-limits
    rules:
      # The replica that served a tenant last has heard the most. Windows of a minute or an hour are rates.
      - alert: ExtprocBudgetNearlySpent
        expr: |
          max by (namespace, job, tenant, limit, per, key, model) (
            extproc_limit_used{per=~"day|month", action="refused"} / (extproc_limit_size > 0)
          ) >= 0.8
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.tenant }} has used {{ $value | humanizePercentage }} of its {{ $labels.limit }} for the
            {{ $labels.per }}{{ with $labels.model }} on {{ . }}{{ end }}{{ with $labels.key }} with the key {{ . }}{{ end }}.
          runbook_url: docs/runbook.md#extprocbudgetnearlyspent

      - alert: ExtprocBillingGap
        expr: max by (namespace, job, kind, subject) (extproc_billing_gaps) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A price or a limit does not do what it seems to: {{ $labels.kind }}, for {{ $labels.subject }}."
          runbook_url: docs/runbook.md#extprocbillinggap

      - alert: ExtprocLimitsNotRestored
        expr: max by (namespace, job) (min_over_time(extproc_limits_restoring[2m])) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A replica cannot read earlier usage from the ledger, so it cannot enforce some limits.
          runbook_url: docs/runbook.md#extproclimitsnotrestored

  - name: llm-extproc-traffic
    rules:
      - alert: ExtprocServerErrors
        expr: |
          sum by (namespace, job, model) (rate(extproc_requests_total{outcome="server_error"}[5m]))
          / sum by (namespace, job, model) (rate(extproc_requests_total{outcome!="rejected"}[5m]))
          > 0.05
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests for {{ $labels.model }} fail on its servers."
          runbook_url: docs/runbook.md#extprocservererrors

      - alert: ExtprocNoReadyEndpoint
        expr: |
          sum by (namespace, job, gen_ai_request_model) (
            rate(gen_ai_server_request_duration_seconds_count{error_type="no_ready_endpoint"}[5m])
          ) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Requests for {{ $labels.gen_ai_request_model }} get 503, because no pod is ready for them.
          runbook_url: docs/runbook.md#extprocnoreadyendpoint

      # Ejections start at 5 s, so a scrape seldom sees the gauge of a pod that keeps coming back.
      - alert: ExtprocEndpointFailing
        expr: |
          max by (namespace, job, pool, endpoint) (
            increase(extproc_endpoint_ejections_total[10m]) + extproc_endpoint_out
          ) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.endpoint }} in the pool {{ $labels.pool }} keeps failing."
          runbook_url: docs/runbook.md#extprocendpointfailing

      - alert: ExtprocEndpointTurningAway
        expr: |
          sum by (namespace, job, pool, endpoint) (rate(extproc_endpoint_turned_away_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.endpoint }} in the pool {{ $labels.pool }} keeps turning requests away."
          runbook_url: docs/runbook.md#extprocendpointturningaway

      - alert: ExtprocQueueOverflowing
        expr: sum by (namespace, job) (rate(extproc_queue_overflows_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The model servers are full, and requests overflow the sidecar's queue.
          runbook_url: docs/runbook.md#extprocqueueoverflowing

      - alert: ExtprocShortOfCache
        expr: sum by (namespace, job, pool) (rate(extproc_cache_shortage_turns_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Live conversations outgrow the caches of pool {{ $labels.pool }}, so some wait long for each turn.
          runbook_url: docs/runbook.md#extprocshortofcache

      - alert: ExtprocUsageEstimated
        expr: |
          sum by (namespace, job, model) (rate(extproc_tokens_total{type=~"input|output", source="estimated"}[15m]))
          / sum by (namespace, job, model) (rate(extproc_tokens_total{type=~"input|output"}[15m]))
          > 0.1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the tokens billed for {{ $labels.model }} are estimates."
          runbook_url: docs/runbook.md#extprocusageestimated

  - name: llm-extproc-sidecar
    rules:
      # The first half names an installation that went away. The second lasts beyond that hour.
      - alert: ExtprocDown
        expr: |
          (
            group by (namespace, job) (last_over_time(extproc_open_requests[1h]))
            unless group by (namespace, job) (extproc_open_requests)
          )
          or absent_over_time(extproc_open_requests[1h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Prometheus can scrape no replica of the sidecar, so requests may be refused or unbilled.
          runbook_url: docs/runbook.md#extprocdown

      - alert: ExtprocOverloaded
        expr: histogram_quantile(0.99, rate(extproc_event_loop_lag_seconds_bucket[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The replica {{ $labels.instance }} is short of CPU, which delays every token.
          runbook_url: docs/runbook.md#extprocoverloaded

      # A priority's series is born at its first refusal, where increase() sees no change.
      - alert: ExtprocSheddingRequests
        expr: |
          sum without (priority) (
            increase(extproc_shed_requests_total[5m]) > 0
            or (extproc_shed_requests_total > 0 unless extproc_shed_requests_total offset 5m)
          )
        labels: {severity: critical}
        annotations:
          summary: The replica {{ $labels.instance }} is refusing requests for lack of CPU.
          runbook_url: docs/runbook.md#extprocsheddingrequests

      # A stage's series is born at its first fault, where increase() sees no change.
      - alert: ExtprocInternalFaults
        expr: |
          sum by (namespace, job, stage) (
            increase(extproc_internal_faults_total[10m]) > 0
            or (extproc_internal_faults_total unless last_over_time(extproc_internal_faults_total[1h] offset 10m))
          )
        labels: {severity: warning}
        annotations:
          summary: The sidecar hit an unexpected error in the stage {{ $labels.stage }}.
          runbook_url: docs/runbook.md#extprocinternalfaults

      - alert: ExtprocConfigInvalid
        expr: min by (namespace, job) (extproc_config_valid) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The config file has a bad edit. The old settings stay in force, and a new replica cannot start.
          runbook_url: docs/runbook.md#extprocconfiginvalid

      - alert: ExtprocProviderFailing
        expr: max by (namespace, job, provider, model) (extproc_provider_failing) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model }} at the provider {{ $labels.provider }} keep failing.
          runbook_url: docs/runbook.md#extprocproviderfailing

      - alert: ExtprocPrefillsFailing
        expr: |
          sum by (namespace, job, pool) (
            rate(extproc_prefills_total{result=~"failed|timed_out|no_handle"}[5m])
            or rate(extproc_split_decisions_total{reason="no_prefiller"}[5m])
          ) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The prefillers of the pool {{ $labels.pool }} are gone or failing.
          runbook_url: docs/runbook.md#extprocprefillsfailing

      - alert: ExtprocFallingBack
        expr: sum by (namespace, job, model, reason) (rate(extproc_fallbacks_total{reason=~"no_endpoint|failing"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model }} go to a fallback, for the reason {{ $labels.reason }}.
          runbook_url: docs/runbook.md#extprocfallingback

      - alert: ExtprocDiscoveryStale
        expr: max by (namespace, job, pool) (extproc_discovery_staleness_seconds) > 180
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The sidecar has had no news of the pods of the pool {{ $labels.pool }} for minutes.
          runbook_url: docs/runbook.md#extprocdiscoverystale

      - alert: ExtprocValkeyDown
        expr: min by (namespace, job) (extproc_valkey_up) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A replica cannot reach Valkey, so it routes and limits from what it alone knows.
          runbook_url: docs/runbook.md#extprocvalkeydown

      - alert: ExtprocPeersUnheard
        expr: extproc_peers_in_step < extproc_replicas - 1 and extproc_valkey_up == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The replica {{ $labels.instance }} reaches Valkey, but does not hear all of the others.
          runbook_url: docs/runbook.md#extprocpeersunheard

      # Where pods are scraped by their annotations, all share one job, and only the last label tells releases apart.
      - alert: ExtprocReplicasApart
        expr: |
          count by (namespace, job, app_kubernetes_io_instance) (extproc_valkey_up == 1)
          > min by (namespace, job, app_kubernetes_io_instance) (extproc_replicas and extproc_valkey_up == 1)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The replicas are on different Valkeys, so each group grants every limit in full.
          runbook_url: docs/runbook.md#extprocreplicasapart

      - alert: ExtprocDatabaseDown
        expr: min by (namespace, job) (extproc_database_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The database takes no writes from a replica. Its usage waits in memory, so do not restart it.
          runbook_url: docs/runbook.md#extprocdatabasedown

      - alert: ExtprocLedgerLosingUsage
        expr: sum by (namespace, job) (increase(extproc_ledger_dropped_requests_total[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: About {{ printf "%.0f" $value }} requests of the last 10 minutes are missing from the ledger.
          runbook_url: docs/runbook.md#extprocledgerlosingusage

      - alert: ExtprocLedgerStalled
        expr: extproc_ledger_stalled_seconds > 60 or extproc_ledger_unwritten_rows > 50000
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A replica's usage is piling up in memory, so do not restart it.
          runbook_url: docs/runbook.md#extprocledgerstalled

      - alert: ExtprocUsageLostAtExit
        expr: |
          last_over_time(extproc_ledger_stalled_seconds[30m]) > 10 unless extproc_ledger_stalled_seconds
          or extproc_ledger_stalled_seconds offset 2m > 10 and time() - process_start_time_seconds < 120
        labels: {severity: critical}
        annotations:
          summary: A replica ended while its usage was waiting for the database.
          runbook_url: docs/runbook.md#extprocusagelostatexit

      - alert: ExtprocLedgerGap
        expr: sum by (namespace, job) (increase(extproc_ledger_gaps_total[30m])) > 0
        labels: {severity: critical}
        annotations:
          summary: The database has lost usage that it had stored, more than the replicas could write again.
          runbook_url: docs/runbook.md#extprocledgergap

      - alert: ExtprocVolumeNearlyFull
        expr: extproc_database_free_bytes < 1.5 * extproc_database_reserve_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: SQLite's volume has {{ $value | humanize1024 }}B left. Uploads stop first, and then the ledger.
          runbook_url: docs/runbook.md#extprocvolumenearlyfull

      - alert: ExtprocLimitsNotShared
        expr: max by (namespace, job) (max_over_time(extproc_ledger_other_writers[5m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Several processes share a ledger but no Valkey, so tenants can overshoot their limits.
          runbook_url: docs/runbook.md#extproclimitsnotshared
