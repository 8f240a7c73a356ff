{{/* What follows from the values. A condition gives "true" or nothing. */}}

{{- define "extproc.mode" -}}
{{- if and .Values.meterOnly (eq .Values.mode "steer") }}meter{{ else }}{{ .Values.mode }}{{ end -}}
{{- end -}}

{{- define "extproc.hasKeys" -}}
{{- range .Values.tenants }}{{ if .keys }}true{{ break }}{{ end }}{{ end -}}
{{- end -}}

{{- define "extproc.asksForKeys" -}}
{{- if or (eq (.Values.auth | default "") "keys") (include "extproc.hasKeys" .) }}true{{ end -}}
{{- end -}}

{{/* Config.enforcing, in extproc/config/schema.py. */}}
{{- define "extproc.enforcing" -}}
{{- $limited := (.Values.tenantDefaults | default dict).limits -}}
{{- range .Values.tenants }}{{ $limited = or $limited .limits }}{{ end -}}
{{- $guarded := or (include "extproc.asksForKeys" .) .Values.tenantHeader .Values.prices $limited -}}
{{- if and $guarded (has .Values.mode (list "steer" "picker")) (not .Values.meterOnly) }}true{{ end -}}
{{- end -}}

{{- define "extproc.wakes" -}}
{{- range .Values.pools }}{{ if kindIs "map" .wake }}true{{ break }}{{ end }}{{ end -}}
{{- end -}}

{{/* A pool's fewest pods under KEDA. Only one that can wake goes down to none. */}}
{{- define "extproc.kedaMinimum" -}}
{{- dig "minReplicas" (ternary 0 1 (kindIs "map" .wake)) .keda | int -}}
{{- end -}}

{{- define "extproc.severalReplicas" -}}
{{- if or .Values.autoscaling.enabled (gt (int .Values.replicas) 1) }}true{{ end -}}
{{- end -}}

{{- define "extproc.bundlesValkey" -}}
{{- if and (include "extproc.severalReplicas" .) (not .Values.valkey) }}true{{ end -}}
{{- end -}}

{{- define "extproc.usesVolume" -}}
{{- if or .Values.persistence.enabled .Values.persistence.existingClaim }}true{{ end -}}
{{- end -}}

{{- define "extproc.isDurable" -}}
{{- if or .Values.database (include "extproc.usesVolume" .) }}true{{ end -}}
{{- end -}}

{{- define "extproc.servesBatches" -}}
{{- if and (include "extproc.isDurable" .) (dig "enabled" true (.Values.batches | default dict)) }}true{{ end -}}
{{- end -}}

{{/* The sidecar's file. Secrets go to it as variables instead. */}}
{{- define "extproc.config" -}}
{{- $config := pick (toJson .Values | fromJson)
      "models" "auth" "tenants" "tenantHeader" "tenantDefaults" "prices" "currency" "passthroughPaths" "pathPrefix" "meterOnly"
      "debugHeaders" "recordBodies" "requests" "routing" "admission" "metrics" "log" "recorder" "ledger" "batches"
      "cors" "tracing" "grpc" "tls" "kubernetes" "drain" -}}
{{- range $list := list "pools" "providers" -}}
  {{- $upstreams := list -}}
  {{- range get $.Values $list | default list -}}
    {{- $upstream := omit . "hostnames" "service" "keda" "apiKey" "caConfigMap" -}}
    {{- if .apiKey }}{{ $_ := set $upstream "apiKeyEnv" (include "extproc.keyVariable" (list $list .name)) }}{{ end -}}
    {{- $upstreams = append $upstreams $upstream -}}
  {{- end -}}
  {{- with $upstreams }}{{ $_ := set $config $list . }}{{ end -}}
{{- end -}}
{{- /* A replica that starts while Valkey is down divides each limit by this. */ -}}
{{- $_ := set $config "replicas" (min 64 (ternary .Values.autoscaling.minReplicas .Values.replicas .Values.autoscaling.enabled)) -}}
{{- if has .Values.mode (list "shadow" "meter") }}{{ $_ = set $config "meterOnly" true }}{{ end -}}
{{- if ($config.tls | default dict).secretName -}}
  {{- $_ = set $config "tls" (dict "certFile" "/etc/extproc-tls/tls.crt" "keyFile" "/etc/extproc-tls/tls.key") -}}
{{- end -}}
{{- if eq .Values.mode "picker" -}}
  {{- if not $config.tls }}{{ $_ = set $config "tls" (dict "selfSigned" true) }}{{ end -}}
  {{- $_ = set $config "requests" (set $config.requests "assumeFullDuplex" (dig "assumeFullDuplex" true $config.requests)) -}}
  {{- $routing := $config.routing | default dict -}}
  {{- $_ = set $config "routing" (set $routing "fallbacks" (dig "fallbacks" 0 $routing)) -}}
{{- end -}}
{{- toYaml $config -}}
{{- end -}}

{{/* Refuses what the schema cannot express, before a pod would crash on it. */}}
{{- define "extproc.check" -}}
{{- if not .Values.gateway.name }}{{ fail "Set gateway.name to the name of your Gateway." }}{{ end -}}
{{- if not .Values.pools -}}
  {{- fail "Set pools, for example: --set 'pools[0].name=llama,pools[0].selector=app=vllm-llama'" -}}
{{- end -}}
{{- range $list, $key := dict "pools" "name" "providers" "name" "models" "name" "tenants" "name" "prices" "model" -}}
  {{- $seen := dict -}}
  {{- range get $.Values $list | default list -}}
    {{- if hasKey $seen (get . $key) }}{{ fail (printf "%s: `%s` appears twice." $list (get . $key)) }}{{ end -}}
    {{- $_ := set $seen (get . $key) true -}}
  {{- end -}}
{{- end -}}
{{- include "extproc.checkUpstreams" . -}}
{{- include "extproc.checkScaling" . -}}
{{- $hashes := dict -}}
{{- range $tenant := .Values.tenants }}{{ range .keys -}}
  {{- $hash := . }}{{ if kindIs "map" . }}{{ $hash = .hash }}{{ end -}}
  {{- if hasKey $hashes (lower $hash) }}{{ fail (printf "tenants: a key of `%s` appears twice." $tenant.name) }}{{ end -}}
  {{- $_ := set $hashes (lower $hash) true -}}
{{- end }}{{ end -}}
{{- if and .Values.tenantHeader $hashes }}{{ fail "Tenants come from keys or from tenantHeader, not both." }}{{ end -}}
{{- include "extproc.checkAuth" . -}}
{{- if and (include "extproc.severalReplicas" .) (include "extproc.usesVolume" .) (not .Values.database) -}}
  {{- fail "With several replicas on SQLite, each would hold a part of the ledger and the batches. Set database to a PostgreSQL URL, and turn persistence off." -}}
{{- end -}}
{{- if and .Values.database (include "extproc.usesVolume" .) -}}
  {{- fail "Set database or persistence, not both. Turning persistence off keeps the volume." -}}
{{- end -}}
{{- if and (.Values.batches | default dict).enabled (not (include "extproc.isDurable" .)) -}}
  {{- fail "Batches need durable storage: set persistence.enabled or database." -}}
{{- end -}}
{{- if gt (int .Values.autoscaling.minReplicas) (int .Values.autoscaling.maxReplicas) -}}
  {{- fail "autoscaling.minReplicas is above autoscaling.maxReplicas." -}}
{{- end -}}
{{- if and (eq .Values.mode "picker") .Values.meterOnly -}}
  {{- fail "With meterOnly the sidecar names no pod, which an InferencePool's gateway needs of its picker. Remove one of the two." -}}
{{- end -}}
{{- if ne .Values.mode "picker" }}{{ include "extproc.checkGateway" . }}{{ end -}}
{{- end -}}

{{- define "extproc.checkAuth" -}}
{{- with .Values.auth -}}
  {{- if and (ne . "keys") (include "extproc.hasKeys" $) }}{{ fail (printf "auth: %s would never ask for the tenants' keys." .) }}{{ end -}}
  {{- if ne (eq . "header") (not (empty $.Values.tenantHeader)) }}{{ fail "auth: header and tenantHeader go together." }}{{ end -}}
  {{- if and (eq . "keys") (not (include "extproc.enforcing" $)) -}}
    {{- fail "auth: keys cannot keep anyone out in a mode that never refuses. Use mode steer or picker, without meterOnly." -}}
  {{- end -}}
{{- end -}}
{{- range append (.Values.tenants | default list) (.Values.tenantDefaults | default dict) -}}
  {{- if and (kindIs "slice" .models) .deniedModels }}{{ fail "A tenant takes models or deniedModels, not both." }}{{ end -}}
  {{- $limits := dict -}}
  {{- range .keys }}{{ if kindIs "map" . }}{{ if .name -}}
    {{- $own := list }}{{ range .limits }}{{ $own = append $own (toJson .) }}{{ end -}}
    {{- $own = sortAlpha $own | join "" -}}
    {{- if and (hasKey $limits .name) (ne (get $limits .name) $own) -}}
      {{- fail (printf "tenants: the keys named `%s` share their counts, so they need the same limits." .name) -}}
    {{- end -}}
    {{- $_ := set $limits .name $own -}}
  {{- end }}{{ end }}{{ end -}}
{{- end -}}
{{- end -}}

{{/* Pools' and providers' keys, and whatever names a provider. */}}
{{- define "extproc.checkUpstreams" -}}
{{- $variables := list }}{{ range .Values.extraEnv }}{{ $variables = append $variables .name }}{{ end -}}
{{- range concat .Values.pools (.Values.providers | default list) -}}
  {{- if and .apiKey .apiKeyEnv }}{{ fail (printf "`%s`: set apiKey or apiKeyEnv, not both." .name) }}{{ end -}}
  {{- if and .apiKeyEnv (not (has .apiKeyEnv $variables)) -}}
    {{- fail (printf "`%s` takes its key from %s, which is not in extraEnv. Add it there, or set apiKey instead." .name .apiKeyEnv) -}}
  {{- end -}}
{{- end -}}
{{- range .Values.providers }}{{ if not (contains "." (urlParse .url).host) -}}
  {{- fail (printf "The provider `%s` needs a full DNS name in its url, such as NAME.NAMESPACE.svc.cluster.local." .name) -}}
{{- end }}{{ end -}}
{{- $named := (.Values.tenantDefaults | default dict).providers | default list -}}
{{- range .Values.tenants }}{{ $named = concat $named (.providers | default list) }}{{ end -}}
{{- range .Values.models -}}
  {{- range concat .targets (.fallbacks | default list) }}{{ $named = append $named .provider }}{{ end -}}
  {{- if and (not (kindIs "invalid" .fallbackAfterSeconds)) (not .fallbacks) -}}
    {{- fail (printf "models: `%s` has fallbackAfterSeconds, which needs fallbacks." .name) -}}
  {{- end -}}
{{- end -}}
{{- range .Values.providers }}{{ $named = without $named .name }}{{ end -}}
{{- range compact $named }}{{ fail (printf "The provider `%s` is named, but is not under providers." .) }}{{ end -}}
{{- if and .Values.providers (or (eq .Values.mode "picker") (not .Values.httpRoute.enabled)) -}}
  {{- fail "Providers are reached by the chart's own routes, so they need httpRoute.enabled and a mode other than picker." -}}
{{- end -}}
{{- end -}}

{{- define "extproc.checkScaling" -}}
{{- range .Values.pools -}}
  {{- $wakes := kindIs "map" .wake -}}
  {{- if and $wakes .service (not (hasKey .service "portName")) -}}
    {{- fail (printf "The pool `%s` wakes behind a Service of yours, so set service.portName to the name of its port, or to an empty string if it has none." .name) -}}
  {{- end -}}
  {{- if .keda -}}
    {{- $fewest := include "extproc.kedaMinimum" . | int -}}
    {{- if not $.Values.keda.prometheusUrl }}{{ fail "Set keda.prometheusUrl to the Prometheus that scrapes the sidecar." }}{{ end -}}
    {{- if gt $fewest (int .keda.maxReplicas) }}{{ fail (printf "The pool `%s` has keda.minReplicas above keda.maxReplicas." .name) }}{{ end -}}
    {{- if and (eq $fewest 0) (not $wakes) }}{{ fail (printf "The pool `%s` needs `wake` to come back from keda.minReplicas: 0." .name) }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{- define "extproc.checkGateway" -}}
{{- $mode := include "extproc.mode" . -}}
{{- if and (.Values.tls | default dict).selfSigned .Values.envoyExtensionPolicy.enabled -}}
  {{- fail "Envoy Gateway cannot verify tls.selfSigned. Use tls.secretName with a BackendTLSPolicy, or mode: picker." -}}
{{- end -}}
{{- if and (ne $mode "steer") .Values.httpRoute.enabled -}}
  {{- range rest .Values.pools }}{{ if not .hostnames -}}
    {{- fail (printf "In mode %s nothing is steered, so the chart's route would send the requests for pool `%s` to the first pool. Give that pool hostnames, or use existingRoutes with httpRoute.enabled=false." $mode .name) -}}
  {{- end }}{{ end -}}
{{- end -}}
{{- if and .Values.tokenRateLimit.enabled (or (eq $mode "shadow") (not .Values.backendTrafficPolicy.enabled)) -}}
  {{- fail "tokenRateLimit needs backendTrafficPolicy.enabled, and a mode other than shadow." -}}
{{- end -}}
{{- if and .Values.backendTrafficPolicy.enabled .Values.backendTrafficPolicy.mergeType (ne $mode "shadow") -}}
  {{- range include "extproc.gatewayPolicies" (list . "BackendTrafficPolicy") | fromJsonArray }}{{ if .spec.httpUpgrade -}}
    {{- fail (printf "The Gateway's BackendTrafficPolicy `%s` has httpUpgrade. Merged with our requestBuffer, that makes a route answer 500. Set backendTrafficPolicy.mergeType to an empty string, and ours replaces it on our routes." .name) -}}
  {{- end }}{{ end -}}
{{- end -}}
{{- $policy := .Values.securityPolicy -}}
{{- if and .Values.tenantHeader $policy (not $policy.extAuth) -}}
  {{- $set := list (dig "apiKeyAuth" "forwardClientIDHeader" "" $policy | lower) (dig "basicAuth" "forwardUsernameHeader" "" $policy | lower) -}}
  {{- range dig "jwt" "providers" list $policy }}{{ range .claimToHeaders }}{{ $set = append $set (lower .header) }}{{ end }}{{ end -}}
  {{- if not (has (lower .Values.tenantHeader) $set) -}}
    {{- fail (printf "securityPolicy never sets the tenantHeader `%s`, so every request would get 401. Name it in jwt.providers[].claimToHeaders, apiKeyAuth.forwardClientIDHeader or basicAuth.forwardUsernameHeader." .Values.tenantHeader) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
