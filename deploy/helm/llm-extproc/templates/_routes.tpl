{{/* Routes and what attaches to them. Each of these gives JSON, for `fromJson` or `fromJsonArray`. */}}

{{/* (list $ pool): the Service behind a pool's rule, as {name, namespace, ports}. */}}
{{- define "extproc.backend" -}}
{{- $ := first . }}{{ $pool := last . -}}
{{- $namespace := $pool.namespace | default $.Release.Namespace -}}
{{- $name := include "extproc.dnsLabel" (list (printf "%s-pool-%s" (include "extproc.nameIn" (list $ $namespace)) $pool.name) 63) -}}
{{- $backend := dict "name" $name "namespace" $namespace "ports" ($pool.ports | default (list 8000) | uniq) -}}
{{- if $pool.service -}}
  {{- $_ := set $backend "name" $pool.service.name -}}
  {{- with $pool.service.port }}{{ $_ = set $backend "ports" (list .) }}{{ end -}}
{{- else if $pool.selector -}}
  {{- $labels := dict -}}
  {{- range splitList "," $pool.selector -}}
    {{- if not (regexMatch "^ *[A-Za-z0-9./_-]+ *==? *[A-Za-z0-9._-]* *$" .) -}}
      {{- fail (printf "A Service can select only by key=value, so the pool `%s` needs `service: {name: ...}`: your own Service over the same pods." $pool.name) -}}
    {{- end -}}
    {{- $term := splitList "=" (nospace .) -}}
    {{- $_ := set $labels (first $term) (last $term) -}}
  {{- end -}}
  {{- $_ := set $backend "selector" $labels -}}
{{- else if $pool.inferencePool -}}
  {{- $found := lookup "inference.networking.k8s.io/v1" "InferencePool" $namespace $pool.inferencePool -}}
  {{- if not $found -}}
    {{- fail (printf "Helm cannot see the InferencePool %s/%s, from which the chart makes a Service. Create it first, or give the pool `service: {name: ..., port: ...}`." $namespace $pool.inferencePool) -}}
  {{- end -}}
  {{- $ports := list }}{{ range $found.spec.targetPorts }}{{ $ports = append $ports .number }}{{ end -}}
  {{- $_ := set (set $backend "selector" $found.spec.selector.matchLabels) "ports" $ports -}}
{{- else -}}
  {{- $_ := set $backend "ports" (list 80) -}}
{{- end -}}
{{- toJson $backend -}}
{{- end -}}

{{/* The sets of hostnames that we serve: the Gateway's, then each pool's own. */}}
{{- define "extproc.sites" -}}
{{- $sites := list (dict "suffix" "" "hostnames" .Values.gateway.hostnames "pool" (first .Values.pools)) -}}
{{- range .Values.pools }}{{ if .hostnames -}}
  {{- $suffix := include "extproc.dnsLabel" (list (printf "pool-%s" .name) 63) -}}
  {{- $sites = append $sites (dict "suffix" (printf "-%s" $suffix) "hostnames" .hostnames "pool" .) -}}
{{- end }}{{ end -}}
{{- toJson $sites -}}
{{- end -}}

{{/*
The chart's inference routes, as [{name, hostnames, rules: [{pool, matched}]}]. Every request first matches
a site's catch-all rule, and then the rule of the pool that we name. A route holds at most 16 rules.
*/}}
{{- define "extproc.inferenceRoutes" -}}
{{- $routes := list -}}
{{- if and .Values.httpRoute.enabled (ne .Values.mode "picker") -}}
{{- range $site := include "extproc.sites" . | fromJsonArray -}}
  {{- $rules := list (dict "pool" $site.pool) -}}
  {{- range $.Values.pools }}{{ if ne .name $site.pool.name -}}
    {{- $rules = append $rules (dict "pool" . "matched" true) -}}
  {{- end }}{{ end -}}
  {{- range $index, $some := chunk 16 $rules -}}
    {{- $name := print (include "extproc.name" $) (ternary "" (printf "-%d" $index) (eq $index 0)) $site.suffix -}}
    {{- $routes = append $routes (dict "name" $name "hostnames" $site.hostnames "rules" $some) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
{{- toJson $routes -}}
{{- end -}}

{{/* (list $ provider): its Service and address, as {provider, name, host, port}. */}}
{{- define "extproc.providerBackend" -}}
{{- $provider := last . }}{{ $authority := (urlParse $provider.url).host | splitList ":" -}}
{{- $name := include "extproc.dnsLabel" (list (printf "%s-provider-%s" (include "extproc.name" (first .)) $provider.name) 63) -}}
{{- dict "provider" $provider.name "name" $name "host" (first $authority) "port" (rest $authority | first | default "443") | toJson -}}
{{- end -}}

{{/*
The providers' routes, as [{name, hostnames, backend}]. Each has its own: Envoy's clusters are named by a rule's
place in its route, so while rules shift, one provider could be sent another's key.
*/}}
{{- define "extproc.providerRoutes" -}}
{{- $routes := list -}}
{{- if eq (include "extproc.mode" .) "steer" -}}
{{- range $site := include "extproc.sites" . | fromJsonArray }}{{ range $.Values.providers -}}
  {{- $backend := include "extproc.providerBackend" (list $ .) | fromJson -}}
  {{- $routes = append $routes (dict "name" (print $backend.name $site.suffix) "hostnames" $site.hostnames "backend" $backend) -}}
{{- end }}{{ end -}}
{{- end -}}
{{- toJson $routes -}}
{{- end -}}

{{/*
The routes to the sidecar's API port, as [{name, hostnames, prefixes}]. Without batches they have /v1/me only
where we know that its callers are authenticated, since a policy of the user's own would not cover it.
With no prefixes they still take the WebSocket that our request buffer would make Envoy refuse.
*/}}
{{- define "extproc.batchRoutes" -}}
{{- $routes := list -}}
{{- $wanted := dig "enabled" (and .Values.httpRoute.enabled (ne .Values.mode "picker")) .Values.batchRoute -}}
{{- $prefixes := list -}}
{{- $authenticates := or (include "extproc.asksForKeys" .) (and .Values.tenantHeader .Values.securityPolicy) -}}
{{- if include "extproc.servesBatches" . -}}
  {{- $prefixes = list "/v1/files" "/v1/batches" "/files" "/batches" "/v1/me" -}}
{{- else if and $authenticates (include "extproc.enforcing" .) -}}
  {{- $prefixes = list "/v1/me" -}}
{{- end -}}
{{- if and $wanted (or $prefixes (has .Values.mode (list "steer" "meter"))) -}}
{{- range include "extproc.sites" . | fromJsonArray -}}
  {{- $routes = append $routes (dict "name" (printf "%s-batches%s" (include "extproc.name" $) .suffix) "hostnames" .hostnames "prefixes" $prefixes) -}}
{{- end -}}
{{- end -}}
{{- toJson $routes -}}
{{- end -}}

{{/* (list $ ownRoutes): targetRefs to those and to existingRoutes, by namespace. A policy lives beside its targets. */}}
{{- define "extproc.targets" -}}
{{- $ := first . }}{{ $targets := dict -}}
{{- range concat (last .) (ternary list $.Values.existingRoutes (eq $.Values.mode "picker")) -}}
  {{- $namespace := .namespace | default $.Release.Namespace -}}
  {{- $target := merge (dict "group" "gateway.networking.k8s.io" "kind" "HTTPRoute") (pick . "name" "sectionName") -}}
  {{- $_ := set $targets $namespace (append (get $targets $namespace | default list) $target) -}}
{{- end -}}
{{- toJson $targets -}}
{{- end -}}

{{- define "extproc.inferenceTargets" -}}
{{- include "extproc.targets" (list . (include "extproc.inferenceRoutes" . | fromJsonArray)) -}}
{{- end -}}

{{- define "extproc.securityTargets" -}}
{{- $routes := concat (include "extproc.inferenceRoutes" . | fromJsonArray) (include "extproc.batchRoutes" . | fromJsonArray) (include "extproc.providerRoutes" . | fromJsonArray) -}}
{{- include "extproc.targets" (list . $routes) -}}
{{- end -}}

{{- define "extproc.gatewayTarget" -}}
{{- $target := dict "group" "gateway.networking.k8s.io" "kind" "Gateway" "name" .Values.gateway.name -}}
{{- with .Values.gateway.sectionName }}{{ $_ := set $target "sectionName" . }}{{ end -}}
{{- toJson $target -}}
{{- end -}}

{{- define "extproc.parentRef" -}}
{{- set (include "extproc.gatewayTarget" . | fromJson) "namespace" (include "extproc.gatewayNamespace" .) | toJson -}}
{{- end -}}

{{- define "extproc.strippedHeaders" -}}
{{- list "x-gateway-destination-endpoint" "x-extproc-pool" "x-extproc-tenant" (.Values.tenantHeader | default "" | lower) | compact | uniq | toJson -}}
{{- end -}}

{{/*
(list $ kind namespace target): the policies of that kind, other than this release's, that apply to any part
of the target. There are none where Helm has no cluster to ask, as in `helm template`.
*/}}
{{- define "extproc.otherPolicies" -}}
{{- $ := first . }}{{ $namespace := index . 2 }}{{ $target := last . }}{{ $found := list -}}
{{- $own := include "extproc.nameIn" (list $ $namespace) -}}
{{- $api := "gateway.envoyproxy.io/v1alpha1" }}{{ $policies := list -}}
{{- if and $.Values.gateway.inspect ($.Capabilities.APIVersions.Has (printf "%s/%s" $api (index . 1))) -}}
  {{- $policies = (lookup $api (index . 1) $namespace "").items -}}
{{- end -}}
{{- range $policy := $policies -}}
  {{- $applies := false -}}
  {{- range append ($policy.spec.targetRefs | default list) $policy.spec.targetRef | compact -}}
    {{- $overlaps := or (not .sectionName) (not $target.sectionName) (eq (toString .sectionName) (toString $target.sectionName)) -}}
    {{- $applies = or $applies (and (eq .kind $target.kind) (eq .name $target.name) $overlaps) -}}
  {{- end -}}
  {{- range $policy.spec.targetSelectors }}{{ if eq .kind $target.kind -}}
    {{- $labels := dig "metadata" "labels" dict (lookup "gateway.networking.k8s.io/v1" $target.kind $namespace $target.name) -}}
    {{- $applies = or $applies (include "extproc.selects" (list . $labels)) -}}
  {{- end }}{{ end -}}
  {{- if and $applies (ne $policy.metadata.name $own) -}}
    {{- $found = append $found (dict "name" $policy.metadata.name "spec" $policy.spec) -}}
  {{- end -}}
{{- end -}}
{{- toJson $found -}}
{{- end -}}

{{/* (list selector labels): "true" or nothing. */}}
{{- define "extproc.selects" -}}
{{- $labels := last . }}{{ $all := true -}}
{{- range $key, $value := (first .).matchLabels }}{{ $all = and $all (hasKey $labels $key) (eq (get $labels $key) $value) }}{{ end -}}
{{- range (first .).matchExpressions -}}
  {{- $present := and (hasKey $labels .key) (or (not .values) (has (get $labels .key) .values)) -}}
  {{- $all = and $all (eq $present (has .operator (list "In" "Exists"))) -}}
{{- end -}}
{{- if $all }}true{{ end -}}
{{- end -}}

{{/* (list $ kind): other policies of that kind on the Gateway. */}}
{{- define "extproc.gatewayPolicies" -}}
{{- $ := first . -}}
{{- include "extproc.otherPolicies" (list $ (last .) (include "extproc.gatewayNamespace" $) (include "extproc.gatewayTarget" $ | fromJson)) -}}
{{- end -}}

{{/* Envoy Gateway lets a route's list of processors replace the Gateway's, so ours must repeat those. */}}
{{- define "extproc.processorsBefore" -}}
{{- $settings := .Values.envoyExtensionPolicy -}}
{{- $processors := $settings.extProcBefore | default list -}}
{{- if and $settings.mergeType (not (hasKey $settings "extProcBefore")) -}}
{{- range include "extproc.gatewayPolicies" (list . "EnvoyExtensionPolicy") | fromJsonArray }}{{ if .spec.extProc -}}
  {{- if $processors -}}
    {{- fail "Several EnvoyExtensionPolicies on the Gateway have external processors. List those that must run on our routes in envoyExtensionPolicy.extProcBefore." -}}
  {{- end -}}
  {{- $processors = .spec.extProc -}}
{{- end }}{{ end -}}
{{- end -}}
{{- $processors = deepCopy $processors -}}
{{- range $processors }}{{ range .backendRefs -}}
  {{- $_ := merge . (dict "namespace" (include "extproc.gatewayNamespace" $)) -}}
{{- end }}{{ end -}}
{{- toJson $processors -}}
{{- end -}}
