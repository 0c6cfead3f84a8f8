{{/*
The cluster's IPv4 service and pod ranges that aren't private anyway, with commas.
The list is in the pods' spec, so it must not change as machines come and go: a
Node's pod range is widened to the /16 around it.
*/}}
{{- define "forkd.clusterRanges" -}}
{{- $found := list }}
{{- if dig "clusterRanges" "lookup" true .Values.AsMap }}
{{- range $version := list "networking.k8s.io/v1" "networking.k8s.io/v1beta1" }}
{{- if $.Capabilities.APIVersions.Has (printf "%s/ServiceCIDR" $version) }}
{{- range (lookup $version "ServiceCIDR" "" "").items }}
{{- $found = concat $found .spec.cidrs }}
{{- end }}
{{- end }}
{{- end }}
{{- range (lookup "v1" "Node" "" "").items }}
{{- range dig "spec" "podCIDRs" list . }}
{{- $found = append $found (regexReplaceAll `^(\d+\.\d+)\.\d+\.\d+/(1[7-9]|2\d|3[0-2])$` . "${1}.0.0/16") }}
{{- end }}
{{- end }}
{{- end }}
{{- $public := dig "clusterRanges" "extra" list .Values.AsMap }}
{{- range uniq $found }}
{{- if not (regexMatch `:|^(10\.|192\.168\.|172\.(1[6-9]|2\d|3[01])\.|100\.(6[4-9]|[7-9]\d|1[01]\d|12[0-7])\.)` .) }}
{{- $public = append $public . }}
{{- end }}
{{- end }}
{{- $public | uniq | sortAlpha | join "," }}
{{- end -}}

{{/*
The node container's resources. Its memory request equals its limit, because the
kubelet first evicts the pods that use more than they request. CPU has no part in
that order, and a CPU limit would only throttle the guests.
*/}}
{{- define "forkd.nodeResources" -}}
{{- $resources := deepCopy (.resources | default dict) }}
{{- $memory := dig "limits" "memory" "" $resources | default (dig "requests" "memory" "" $resources) | default "2Gi" }}
{{- $resources = merge $resources (dict "requests" (dict "memory" $memory) "limits" (dict "memory" $memory)) }}
{{- with .kvmResource }}
{{- $resources = merge $resources (dict "limits" (dict . 1)) }}
{{- end }}
{{- toYaml $resources }}
{{- end -}}
