# Run with: promtool test rules alerts_test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: an overdue job alerts once, however many consoles see it
    interval: 1m
    input_series:
      - {series: 'shardjob_cluster_job_next_due_timestamp_seconds{namespace="pay", job_name="stuck", instance="a"}', values: '120x20'}
      - {series: 'shardjob_cluster_job_next_due_timestamp_seconds{namespace="pay", job_name="stuck", instance="b"}', values: '120x20'}
      - {series: 'shardjob_cluster_job_next_due_timestamp_seconds{namespace="pay", job_name="punctual"}', values: '1+60x20'}
      - {series: 'shardjob_cluster_job_next_due_timestamp_seconds{namespace="pay", job_name="nightly"}', values: '86400x20'}
      - {series: 'shardjob_cluster_job_next_due_timestamp_seconds{namespace="pay", job_name="recovers"}', values: '120x5 86400x15'}
    alert_rule_test:
      - {eval_time: 7m, alertname: ShardjobJobOverdue, exp_alerts: []}
      - eval_time: 8m
        alertname: ShardjobJobOverdue
        exp_alerts:
          - exp_labels: {severity: critical, namespace: pay, job_name: stuck}
            exp_annotations:
              summary: Job stuck has a fire that is 6m 0s overdue
              check: shardjob --namespace pay status stuck

  - name: a long run warns, and its job is overdue only once the holder has died
    interval: 1m
    input_series:
      - {series: 'shardjob_cluster_job_next_due_timestamp_seconds{namespace="pay", job_name="slow"}', values: '0x20'}
      - {series: 'shardjob_cluster_job_overrunning{namespace="pay", job_name="slow"}', values: '0 1x9 0x9'}
    alert_rule_test:
      - {eval_time: 10m, alertname: ShardjobJobOverdue, exp_alerts: []}
      - eval_time: 10m
        alertname: ShardjobJobOverrunning
        exp_alerts:
          - exp_labels: {severity: warning, namespace: pay, job_name: slow}
            exp_annotations:
              summary: A run of job slow has not ended, and blocks its next fire
              check: shardjob --namespace pay status slow
      - {eval_time: 16m, alertname: ShardjobJobOverrunning, exp_alerts: []}
      - eval_time: 16m
        alertname: ShardjobJobOverdue
        exp_alerts:
          - exp_labels: {severity: critical, namespace: pay, job_name: slow}
            exp_annotations:
              summary: Job slow has a fire that is 16m 0s overdue
              check: shardjob --namespace pay status slow

  - name: a frequent job is not overdue between scrapes
    interval: 290s
    input_series:
      - {series: 'shardjob_cluster_job_next_due_timestamp_seconds{namespace="pay", job_name="punctual"}', values: '1+290x10'}
    alert_rule_test:
      - {eval_time: 9m, alertname: ShardjobJobOverdue, exp_alerts: []}
      - {eval_time: 14m, alertname: ShardjobJobOverdue, exp_alerts: []}

  - name: a failed fire alerts until one succeeds or the job is paused
    interval: 1m
    input_series:
      - {series: 'shardjob_cluster_job_last_fire_failed{namespace="pay", job_name="broken"}', values: '1x9 0x5'}
      - {series: 'shardjob_cluster_job_paused{namespace="pay", job_name="broken"}', values: '0x15'}
      - {series: 'shardjob_cluster_job_last_fire_failed{namespace="pay", job_name="paused"}', values: '1x15'}
      - {series: 'shardjob_cluster_job_paused{namespace="pay", job_name="paused"}', values: '1x15'}
    alert_rule_test:
      - {eval_time: 4m, alertname: ShardjobLastFireFailed, exp_alerts: []}
      - eval_time: 5m
        alertname: ShardjobLastFireFailed
        exp_alerts:
          - exp_labels: {severity: critical, namespace: pay, job_name: broken}
            exp_annotations:
              summary: The last fire of job broken failed
              check: shardjob --namespace pay status broken
      - {eval_time: 10m, alertname: ShardjobLastFireFailed, exp_alerts: []}

  - name: items that stay unheld alert, and a failover does not
    interval: 1m
    input_series:
      - {series: 'shardjob_cluster_job_items{namespace="pay", job_name="orphan", state="unheld"}', values: '3x10'}
      - {series: 'shardjob_cluster_job_items{namespace="pay", job_name="moving", state="unheld"}', values: '0 0 0 0 4 4 0x4'}
      - {series: 'shardjob_cluster_job_items{namespace="pay", job_name="moving", state="held"}', values: '4x10'}
      - {series: 'shardjob_cluster_job_items{namespace="pay", job_name="paused", state="unheld"}', values: '1x10'}
      - {series: 'shardjob_cluster_job_paused{namespace="pay", job_name="paused"}', values: '1x10'}
    alert_rule_test:
      - eval_time: 5m
        alertname: ShardjobItemsUnheld
        exp_alerts:
          - exp_labels: {severity: warning, namespace: pay, job_name: orphan}
            exp_annotations:
              summary: No instance holds 3 of the items of job orphan
              check: shardjob --namespace pay status orphan

  - name: a namespace with no instance is not also without a leader
    interval: 1m
    input_series:
      - {series: 'shardjob_cluster_instances{namespace="pay"}', values: '2 0x10'}
      - {series: 'shardjob_cluster_leaders{namespace="pay"}', values: '1 0x10'}
    alert_rule_test:
      - {eval_time: 2m, alertname: ShardjobNoInstances, exp_alerts: []}
      - eval_time: 3m
        alertname: ShardjobNoInstances
        exp_alerts:
          - exp_labels: {severity: critical, namespace: pay}
            exp_annotations:
              summary: Namespace pay has no live instance, so nothing runs
      - {eval_time: 10m, alertname: ShardjobNoLeader, exp_alerts: []}

  - name: instances without a leader
    interval: 1m
    input_series:
      - {series: 'shardjob_cluster_instances{namespace="pay"}', values: '2x10'}
      - {series: 'shardjob_cluster_leaders{namespace="pay"}', values: '1 0x9'}
    alert_rule_test:
      - {eval_time: 5m, alertname: ShardjobNoLeader, exp_alerts: []}
      - eval_time: 6m
        alertname: ShardjobNoLeader
        exp_alerts:
          - exp_labels: {severity: warning, namespace: pay}
            exp_annotations:
              summary: Namespace pay has no leader, so items do not move or fail over
      - {eval_time: 6m, alertname: ShardjobNoInstances, exp_alerts: []}

  - name: etcd is unreachable only if no console reads it
    interval: 1m
    input_series:
      - {series: 'shardjob_cluster_up{namespace="pay", instance="a"}', values: '0x12'}
      - {series: 'shardjob_cluster_up{namespace="pay", instance="b"}', values: '1x4 0x7'}
    alert_rule_test:
      - {eval_time: 6m, alertname: ShardjobEtcdUnreachable, exp_alerts: []}
      - eval_time: 7m
        alertname: ShardjobEtcdUnreachable
        exp_alerts:
          - exp_labels: {severity: critical, namespace: pay}
            exp_annotations:
              summary: No console can read namespace pay from etcd
      - {eval_time: 12m, alertname: ShardjobClusterViewMissing, exp_alerts: []}

  - name: no console at all
    interval: 1m
    input_series:
      - {series: 'shardjob_healthy{namespace="pay", instance_id="a"}', values: '1x12'}
    alert_rule_test:
      - {eval_time: 9m, alertname: ShardjobClusterViewMissing, exp_alerts: []}
      - eval_time: 10m
        alertname: ShardjobClusterViewMissing
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Prometheus scrapes no console, so an overdue job would not alert

  - name: a namespace that no console shows
    interval: 1m
    input_series:
      - {series: 'shardjob_healthy{namespace="pay", instance_id="a"}', values: '1x12'}
      - {series: 'shardjob_healthy{namespace="mail"}', values: '1x12'}
      - {series: 'shardjob_cluster_up{namespace="mail"}', values: '1x12'}
    alert_rule_test:
      - eval_time: 10m
        alertname: ShardjobClusterViewMissing
        exp_alerts:
          - exp_labels: {severity: warning, namespace: pay}
            exp_annotations:
              summary: Prometheus scrapes no console of namespace pay, so an overdue job would not alert

  - name: etcd fills up
    interval: 1m
    input_series:
      - {series: 'shardjob_etcd_size_bytes{namespace="pay"}', values: '700x4 900x10'}
      - {series: 'shardjob_etcd_quota_bytes{namespace="pay"}', values: '1000x15'}
    alert_rule_test:
      - {eval_time: 9m, alertname: ShardjobEtcdNearlyFull, exp_alerts: []}
      - eval_time: 10m
        alertname: ShardjobEtcdNearlyFull
        exp_alerts:
          - exp_labels: {severity: critical, namespace: pay}
            exp_annotations:
              summary: etcd is at 90% of its quota, at which it refuses all writes

  - name: an etcd that reports its quota only as a metric
    interval: 1m
    input_series:
      - {series: 'shardjob_etcd_size_bytes{namespace="pay"}', values: '200x9 900x10'}
      - {series: 'etcd_mvcc_db_total_size_in_bytes{job="etcd", instance="a"}', values: '200x9 900x10'}
      - {series: 'etcd_server_quota_backend_bytes{job="etcd", instance="a"}', values: '1000x20'}
    alert_rule_test:
      - {eval_time: 9m, alertname: ShardjobEtcdNearlyFull, exp_alerts: []}
      - eval_time: 15m
        alertname: ShardjobEtcdNearlyFull
        exp_alerts:
          - exp_labels: {severity: critical, job: etcd}
            exp_annotations:
              summary: etcd is at 90% of its quota, at which it refuses all writes

  - name: failed runs alert for 15 minutes, also as the first value of a series
    interval: 1m
    input_series:
      - {series: 'shardjob_runs_total{namespace="pay", job_name="old", outcome="failed"}', values: '0x19 1x30'}
      - {series: 'shardjob_runs_total{namespace="pay", job_name="new", outcome="timed_out"}', values: '_x20 1x30'}
      - {series: 'shardjob_runs_total{namespace="pay", job_name="fine", outcome="succeeded"}', values: '0+5x50'}
      - {series: 'shardjob_runs_total{namespace="pay", job_name="fine", outcome="stopped"}', values: '0+1x50'}
      - {series: 'shardjob_runs_total{namespace="pay", job_name="fine", outcome="failed"}', values: '0x50'}
    alert_rule_test:
      - {eval_time: 19m, alertname: ShardjobRunsFailed, exp_alerts: []}
      - eval_time: 21m
        alertname: ShardjobRunsFailed
        exp_alerts:
          - exp_labels: {severity: warning, namespace: pay, job_name: old, outcome: failed}
            exp_annotations:
              summary: Runs of job old ended as failed in the last 15 minutes
              check: shardjob --namespace pay status old
          - exp_labels: {severity: warning, namespace: pay, job_name: new, outcome: timed_out}
            exp_annotations:
              summary: Runs of job new ended as timed_out in the last 15 minutes
              check: shardjob --namespace pay status new
      - {eval_time: 36m, alertname: ShardjobRunsFailed, exp_alerts: []}

  - name: only skips that nobody asked for alert, and a gap in the scrapes does not repeat them
    interval: 1m
    input_series:
      - {series: 'shardjob_skips_total{namespace="pay", job_name="old", reason="queue_full"}', values: '0x19 4x50'}
      - {series: 'shardjob_skips_total{namespace="pay", job_name="new", reason="misfire"}', values: '_x20 7x19 _x25 7x5'}
      - {series: 'shardjob_skips_total{namespace="pay", job_name="fine", reason="paused"}', values: '0+5x70'}
      - {series: 'shardjob_skips_total{namespace="pay", job_name="fine", reason="handler"}', values: '0+5x70'}
    alert_rule_test:
      - {eval_time: 19m, alertname: ShardjobFiresSkipped, exp_alerts: []}
      - eval_time: 21m
        alertname: ShardjobFiresSkipped
        exp_alerts:
          - exp_labels: {severity: warning, namespace: pay, job_name: old, reason: queue_full}
            exp_annotations:
              summary: Job old skipped fires (queue_full) in the last 15 minutes
              check: shardjob --namespace pay status old
          - exp_labels: {severity: warning, namespace: pay, job_name: new, reason: misfire}
            exp_annotations:
              summary: Job new skipped fires (misfire) in the last 15 minutes
              check: shardjob --namespace pay status new
      - {eval_time: 36m, alertname: ShardjobFiresSkipped, exp_alerts: []}
      - {eval_time: 67m, alertname: ShardjobFiresSkipped, exp_alerts: []}

  - name: only a pause that failures caused alerts
    interval: 1m
    input_series:
      - {series: 'shardjob_cluster_job_paused_by_failures{namespace="pay", job_name="settle"}', values: '0 1 1 0'}
      - {series: 'shardjob_cluster_job_paused_by_failures{namespace="pay", job_name="fine"}', values: '0x3'}
    alert_rule_test:
      - eval_time: 2m
        alertname: ShardjobJobPausedByFailures
        exp_alerts:
          - exp_labels: {severity: critical, namespace: pay, job_name: settle}
            exp_annotations:
              summary: Job settle was paused after consecutive failures, and runs again only once it is resumed
              check: shardjob --namespace pay status settle
      - {eval_time: 3m, alertname: ShardjobJobPausedByFailures, exp_alerts: []}

  - name: a missed deadline alerts until its fire succeeds
    interval: 1m
    input_series:
      - {series: 'shardjob_cluster_job_deadline_missed{namespace="pay", job_name="settle"}', values: '0 1 1 0'}
      - {series: 'shardjob_cluster_job_deadline_missed{namespace="pay", job_name="fine"}', values: '0x3'}
    alert_rule_test:
      - eval_time: 1m
        alertname: ShardjobDeadlineMissed
        exp_alerts:
          - exp_labels: {severity: critical, namespace: pay, job_name: settle}
            exp_annotations:
              summary: Job settle has a fire that is past its deadline and has not succeeded
              check: shardjob --namespace pay status settle
      - {eval_time: 3m, alertname: ShardjobDeadlineMissed, exp_alerts: []}

  - name: an unhealthy instance
    interval: 1m
    input_series:
      - {series: 'shardjob_healthy{namespace="pay", instance_id="a"}', values: '0x30'}
      - {series: 'shardjob_healthy{namespace="pay", instance_id="b"}', values: '1 0 0 1x27'}
      - {series: 'shardjob_lease_losses_total{namespace="pay", instance_id="a"}', values: '0 0 1x28'}
      - {series: 'shardjob_lease_losses_total{namespace="pay", instance_id="b"}', values: '0x30'}
      - {series: 'shardjob_queue_depth{namespace="pay", instance_id="a"}', values: '8x30'}
      - {series: 'shardjob_queue_depth{namespace="pay", instance_id="b"}', values: '9x14 0 9x14'}
    alert_rule_test:
      - {eval_time: 4m, alertname: ShardjobInstanceUnhealthy, exp_alerts: []}
      - eval_time: 5m
        alertname: ShardjobInstanceUnhealthy
        exp_alerts:
          - exp_labels: {severity: warning, namespace: pay, instance_id: a}
            exp_annotations:
              summary: Instance a is unhealthy; its log says why
      - eval_time: 2m
        alertname: ShardjobLeaseLost
        exp_alerts:
          - exp_labels: {severity: warning, namespace: pay, instance_id: a}
            exp_annotations:
              summary: Instance a lost its lease in the last 15 minutes, and cancelled its handlers
      - {eval_time: 18m, alertname: ShardjobLeaseLost, exp_alerts: []}
      - {eval_time: 29m, alertname: ShardjobQueueBacklog, exp_alerts: []}
      - eval_time: 30m
        alertname: ShardjobQueueBacklog
        exp_alerts:
          - exp_labels: {severity: warning, namespace: pay, instance_id: a}
            exp_annotations:
              summary: Runs have waited for a slot on instance a for 30 minutes; 8 wait now

  - name: late starts
    interval: 1m
    input_series:
      - {series: 'shardjob_start_lag_seconds_bucket{namespace="pay", le="5"}', values: '0+80x20'}
      - {series: 'shardjob_start_lag_seconds_bucket{namespace="pay", le="15"}', values: '0+100x20'}
      - {series: 'shardjob_start_lag_seconds_bucket{namespace="pay", le="+Inf"}', values: '0+100x20'}
      - {series: 'shardjob_start_lag_seconds_bucket{namespace="mail", le="5"}', values: '0+95x20'}
      - {series: 'shardjob_start_lag_seconds_bucket{namespace="mail", le="15"}', values: '0+100x20'}
      - {series: 'shardjob_start_lag_seconds_bucket{namespace="mail", le="+Inf"}', values: '0+100x20'}
    alert_rule_test:
      - {eval_time: 15m, alertname: ShardjobStartsLate, exp_alerts: []}
      - eval_time: 16m
        alertname: ShardjobStartsLate
        exp_alerts:
          - exp_labels: {severity: warning, namespace: pay}
            exp_annotations:
              summary: A tenth of the runs in namespace pay start more than 5 s late

  - name: slow writes
    interval: 1m
    input_series:
      - {series: 'shardjob_etcd_write_duration_seconds_bucket{namespace="pay", le="0.5"}', values: '0+80x20'}
      - {series: 'shardjob_etcd_write_duration_seconds_bucket{namespace="pay", le="1"}', values: '0+100x20'}
      - {series: 'shardjob_etcd_write_duration_seconds_bucket{namespace="pay", le="+Inf"}', values: '0+100x20'}
      - {series: 'shardjob_etcd_write_duration_seconds_bucket{namespace="mail", le="0.5"}', values: '0+95x20'}
      - {series: 'shardjob_etcd_write_duration_seconds_bucket{namespace="mail", le="1"}', values: '0+100x20'}
      - {series: 'shardjob_etcd_write_duration_seconds_bucket{namespace="mail", le="+Inf"}', values: '0+100x20'}
    alert_rule_test:
      - {eval_time: 10m, alertname: ShardjobEtcdWritesSlow, exp_alerts: []}
      - eval_time: 11m
        alertname: ShardjobEtcdWritesSlow
        exp_alerts:
          - exp_labels: {severity: warning, namespace: pay}
            exp_annotations:
              summary: A tenth of the writes to etcd in namespace pay take more than 0.5 s
