# Prometheus alert rules for Shardjob. docs/metrics.md explains them; alerts_test.yml tests them.
groups:
  # These read the console's view of etcd, so they work while every instance is down.
  - name: shardjob-cluster
    rules:
      - alert: ShardjobJobOverdue
        # The sample's own time is used, not time(), so that a long scrape interval is not lateness.
        expr: |
          max by (namespace, job_name) (
            timestamp(shardjob_cluster_job_next_due_timestamp_seconds) - shardjob_cluster_job_next_due_timestamp_seconds
          ) > 15
          unless max by (namespace, job_name) (shardjob_cluster_job_overrunning) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_name }} has a fire that is {{ $value | humanizeDuration }} overdue"
          check: "shardjob --namespace {{ $labels.namespace }} status {{ $labels.job_name }}"

      - alert: ShardjobJobOverrunning
        expr: max by (namespace, job_name) (shardjob_cluster_job_overrunning) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A run of job {{ $labels.job_name }} has not ended, and blocks its next fire"
          check: "shardjob --namespace {{ $labels.namespace }} status {{ $labels.job_name }}"

      - alert: ShardjobLastFireFailed
        expr: |
          max by (namespace, job_name) (shardjob_cluster_job_last_fire_failed) == 1
          unless max by (namespace, job_name) (shardjob_cluster_job_paused) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The last fire of job {{ $labels.job_name }} failed"
          check: "shardjob --namespace {{ $labels.namespace }} status {{ $labels.job_name }}"

      # The rule above ignores a paused job.
      - alert: ShardjobJobPausedByFailures
        expr: max by (namespace, job_name) (shardjob_cluster_job_paused_by_failures) == 1
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_name }} was paused after consecutive failures, and runs again only once it is resumed"
          check: "shardjob --namespace {{ $labels.namespace }} status {{ $labels.job_name }}"

      - alert: ShardjobDeadlineMissed
        expr: max by (namespace, job_name) (shardjob_cluster_job_deadline_missed) == 1
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_name }} has a fire that is past its deadline and has not succeeded"
          check: "shardjob --namespace {{ $labels.namespace }} status {{ $labels.job_name }}"

      - alert: ShardjobItemsUnheld
        expr: |
          max by (namespace, job_name) (shardjob_cluster_job_items{state="unheld"}) > 0
          unless max by (namespace, job_name) (shardjob_cluster_job_paused) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No instance holds {{ $value }} of the items of job {{ $labels.job_name }}"
          check: "shardjob --namespace {{ $labels.namespace }} status {{ $labels.job_name }}"

      - alert: ShardjobNoInstances
        expr: max by (namespace) (shardjob_cluster_instances) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Namespace {{ $labels.namespace }} has no live instance, so nothing runs"

      - alert: ShardjobNoLeader
        expr: |
          max by (namespace) (shardjob_cluster_leaders) == 0
          and max by (namespace) (shardjob_cluster_instances) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Namespace {{ $labels.namespace }} has no leader, so items do not move or fail over"

      - alert: ShardjobEtcdUnreachable
        expr: max by (namespace) (shardjob_cluster_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No console can read namespace {{ $labels.namespace }} from etcd"

      - alert: ShardjobClusterViewMissing
        expr: |
          absent(shardjob_cluster_up)
          or (group by (namespace) (shardjob_healthy) unless group by (namespace) (shardjob_cluster_up) and on () group(shardjob_cluster_up))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Prometheus scrapes no console{{ with $labels.namespace }} of namespace {{ . }}{{ end }}, so an overdue job would not alert"

      # etcd's own metrics have its real quota in every release. The console's cover an etcd that Prometheus does
      # not scrape, such as the embedded one; it exports no quota that it has only assumed.
      - alert: ShardjobEtcdNearlyFull
        expr: |
          max by (job) (etcd_mvcc_db_total_size_in_bytes / (etcd_server_quota_backend_bytes > 0)) > 0.8
          or max by (namespace) (shardjob_etcd_size_bytes / shardjob_etcd_quota_bytes) > 0.8
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "etcd is at {{ $value | humanizePercentage }} of its quota, at which it refuses all writes"

  - name: shardjob-instances
    rules:
      # increase() misses the count with which a series first appears, as when a new instance skips
      # fires before its first scrape. The second half of these two expressions finds that count.
      - alert: ShardjobRunsFailed
        expr: |
          sum by (namespace, job_name, outcome) (
            increase(shardjob_runs_total{outcome=~"failed|timed_out|interrupted"}[15m]) > 0
            or (shardjob_runs_total{outcome=~"failed|timed_out|interrupted"} > 0 unless last_over_time(shardjob_runs_total{outcome=~"failed|timed_out|interrupted"}[1h] offset 15m))
          )
        labels: {severity: warning}
        annotations:
          summary: "Runs of job {{ $labels.job_name }} ended as {{ $labels.outcome }} in the last 15 minutes"
          check: "shardjob --namespace {{ $labels.namespace }} status {{ $labels.job_name }}"

      - alert: ShardjobFiresSkipped
        expr: |
          sum by (namespace, job_name, reason) (
            increase(shardjob_skips_total{reason=~"misfire|queue_full"}[15m]) > 0
            or (shardjob_skips_total{reason=~"misfire|queue_full"} > 0 unless last_over_time(shardjob_skips_total{reason=~"misfire|queue_full"}[1h] offset 15m))
          )
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_name }} skipped fires ({{ $labels.reason }}) in the last 15 minutes"
          check: "shardjob --namespace {{ $labels.namespace }} status {{ $labels.job_name }}"

      - alert: ShardjobInstanceUnhealthy
        expr: max by (namespace, instance_id) (shardjob_healthy) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Instance {{ $labels.instance_id }} is unhealthy; its log says why"

      - alert: ShardjobLeaseLost
        expr: sum by (namespace, instance_id) (increase(shardjob_lease_losses_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Instance {{ $labels.instance_id }} lost its lease in the last 15 minutes, and cancelled its handlers"

      - alert: ShardjobStartsLate
        expr: histogram_quantile(0.9, sum by (namespace, le) (rate(shardjob_start_lag_seconds_bucket[5m]))) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the runs in namespace {{ $labels.namespace }} start more than 5 s late"

      - alert: ShardjobQueueBacklog
        expr: max by (namespace, instance_id) (shardjob_queue_depth) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Runs have waited for a slot on instance {{ $labels.instance_id }} for 30 minutes; {{ $value }} wait now"

      - alert: ShardjobEtcdWritesSlow
        expr: histogram_quantile(0.9, sum by (namespace, le) (rate(shardjob_etcd_write_duration_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A tenth of the writes to etcd in namespace {{ $labels.namespace }} take more than 0.5 s"
