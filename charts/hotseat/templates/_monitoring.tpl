{{/* monitoring/dashboard.yaml as Grafana's JSON, with each row's panels from left to right. */}}
{{- define "hotseat.dashboard" -}}
{{- $source := dict "type" "prometheus" "uid" "${datasource}" -}}
{{- $panels := list }}{{ $y := 0 -}}
{{- range .Files.Get "monitoring/dashboard.yaml" | fromYamlArray -}}
  {{- $place := dict "x" 0 "y" $y "w" 24 "h" 1 -}}
  {{- $panels = append $panels (dict "id" (len $panels | add1) "type" "row" "title" .row "gridPos" $place) -}}
  {{- $x := 0 }}{{ $height := 0 }}{{ $y = add1 $y -}}
  {{- range .panels -}}
    {{- $type := default "timeseries" .type }}{{ $width := default 8 .width | int -}}
    {{- if gt (add $x $width) 24 }}{{ $x = 0 }}{{ $y = add $y $height }}{{ end -}}
    {{- $height = eq $type "stat" | ternary 3 7 -}}
    {{- $targets := list -}}
    {{- range $legend, $query := .queries -}}
      {{- $targets = append $targets (dict "refId" (printf "%c" (len $targets | add 65)) "expr" $query "legendFormat" $legend) -}}
    {{- end -}}
    {{- $fields := dict "unit" (default "short" .unit) "min" 0 "color" (dict "mode" "palette-classic") -}}
    {{- $panel := dict "id" (len $panels | add1) "type" $type "title" .title "datasource" $source "targets" $targets -}}
    {{- $_ := set $panel "gridPos" (dict "x" $x "y" $y "w" $width "h" $height) -}}
    {{- $panels = append $panels (set $panel "fieldConfig" (dict "defaults" $fields "overrides" list)) -}}
    {{- $x = add $x $width -}}
  {{- end -}}
  {{- $y = add $y $height -}}
{{- end -}}
{{- $variables := list (dict "name" "datasource" "type" "datasource" "query" "prometheus") -}}
{{- range $label, $metric := dict "gpu" "hotseat_gpu_capacity_bytes" "model" "hotseat_model_desired_replicas" -}}
  {{- $query := dict "name" $label "type" "query" "datasource" $source "query" (printf "label_values(%s, %s)" $metric $label) -}}
  {{- $choice := dict "multi" true "includeAll" true "allValue" ".*" "current" (dict "text" "All" "value" "$__all") "refresh" 2 "sort" 1 -}}
  {{- $variables = append $variables (merge $query $choice) -}}
{{- end -}}
{{- $time := dict "from" "now-1h" "to" "now" -}}
{{ dict "uid" "hotseat" "title" "Hotseat" "schemaVersion" 39 "refresh" "30s" "time" $time "templating" (dict "list" $variables) "panels" $panels | toJson }}
{{- end }}
