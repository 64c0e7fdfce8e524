# Prometheus alert rules for kvd, scraped as the job `kvd`. docs/monitoring.md describes the series.
groups:
  - name: kvd
    rules:
      - alert: KvdDown
        expr: up{job="kvd"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "kvd on {{ $labels.instance }} does not answer, so its engines recompute every prompt."

      - alert: KvdRestartsOften
        expr: changes(process_start_time_seconds{job="kvd"}[30m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "kvd on {{ $labels.instance }} keeps restarting. Its log says why."

      - alert: KvdTierFailing
        expr: kvd_tier_healthy == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.tier }} tier at {{ $labels.location }} is stalled, full, unreachable or refuses writes."

      - alert: KvdDamagedObjects
        expr: >-
          increase(kvd_checksum_failures_total[15m]) > 0
          or increase(kvd_disk_corrupt_objects_total[15m]) > 0
          or increase(kvd_remote_corrupt_objects_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Objects on {{ $labels.instance }} failed validation and were recomputed. Run `kvd verify`, and check the hardware."

      - alert: KvdRefusesStores
        expr: rate(kvd_refused_objects_total[10m]) > 0.1 * rate(kvd_stored_objects_total[10m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "kvd on {{ $labels.instance }} has no room for many stores. `kvd ls` shows the pins and quotas."

      - alert: KvdWritesFallBehind
        expr: rate(kvd_unwritten_objects_total[10m]) > ignoring (tier) group_left 0.1 * rate(kvd_stored_objects_total[10m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Objects leave RAM on {{ $labels.instance }} before the {{ $labels.tier }} tier has them."

      - alert: KvdCannotExpire
        expr: increase(kvd_failed_expiries_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "kvd on {{ $labels.instance }} failed to erase objects that are older than max-age."

      - alert: KvdEngineStalls
        expr: increase(kvd_expired_leases_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "An engine on {{ $labels.instance }} stalled while it read. `kvd clients` lists them."

      - alert: KvdSlowLookups
        expr: histogram_quantile(0.99, rate(kvd_request_seconds_bucket{request="Lookup"}[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One lookup in a hundred on {{ $labels.instance }} takes over 100 ms. A slow remote tier is the usual cause."

      - alert: KvdWouldGainFromMoreRoom
        expr: >-
          (rate(kvd_estimate_hit_tokens_total{scale="2"}[6h]) - ignoring (scale) rate(kvd_estimate_hit_tokens_total{scale="1"}[6h]))
          / ignoring (tier) group_left rate(kvd_estimate_lookup_tokens_total[6h]) > 0.1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Twice the {{ $labels.tier }} on {{ $labels.instance }} would raise that tier's hit rate by over 10 points."
