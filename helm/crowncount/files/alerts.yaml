# Prometheus loads this file as it is. The chart narrows the job's selector to one release.
groups:
  - name: crowncount
    rules:
      - alert: CrowncountNotReady
        expr: absent(crowncount_ready{job="crowncount"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica is ready, or none can be scraped.
      - alert: CrowncountReplicaNotReady
        expr: crowncount_ready{job="crowncount"} == 0 or up{job="crowncount"} == 0
        for: 30m  # longer than a cold engine build
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not been ready for 30 minutes."
      - alert: CrowncountSlow
        expr: >-
          histogram_quantile(0.99, sum by (job, namespace, le)
            (rate(crowncount_request_duration_seconds_bucket{job="crowncount"}[5m]))) > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: More than 1 in 100 detections take over 5 s.
      - alert: CrowncountErrors
        expr: >-
          sum by (job, namespace) (rate(crowncount_requests_total{job="crowncount",status=~"5.."}[5m]))
          / sum by (job, namespace) (rate(crowncount_requests_total{job="crowncount"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: More than 1 in 100 detections fail or are rejected.
      - alert: CrowncountGpuSaturated
        # A job saturates a GPU by design, at a low priority, so the alert also requires a queue wait.
        expr: >-
          avg_over_time(crowncount_gpu_utilization_ratio{job="crowncount"}[5m]) > 0.8
          and on (instance, device)
          rate(crowncount_queue_wait_seconds_sum{job="crowncount"}[5m])
          / rate(crowncount_queue_wait_seconds_count{job="crowncount"}[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} is over 80% busy, and requests wait for it."
      - alert: CrowncountQueueing
        # CPUs and MIG slices report no utilisation.
        expr: >-
          sum by (job, namespace) (rate(crowncount_queue_wait_seconds_sum{job="crowncount"}[5m]))
          / sum by (job, namespace) (rate(crowncount_queue_wait_seconds_count{job="crowncount"}[5m])) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests wait over 1 s for the engine, on average.
      - alert: CrowncountEngineRestarting
        expr: changes(crowncount_engine_starts_total{job="crowncount"}[30m]) >= 2
        labels: {severity: warning}
        annotations:
          summary: "The engine for {{ $labels.device }} on {{ $labels.instance }} restarts repeatedly."
      - alert: CrowncountDatabaseFailing
        # The probes pass through an outage, but stored keys stop working after five minutes of it.
        expr: sum by (job, namespace) (rate(crowncount_database_failures_total{job="crowncount"}[2m])) > 0.1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The database cannot be reached, or is full.
      - alert: CrowncountNoJobWorker
        expr: >-
          max by (job, namespace) (crowncount_unfinished_tasks{job="crowncount",kind="job"}) > 0
          and max by (job, namespace) (crowncount_workers{job="crowncount",work="jobs"}) == 0
        for: 30m  # longer than scaling up from zero with a cold engine build
        labels: {severity: critical}
        annotations:
          summary: Jobs are waiting, and no worker is running.
      - alert: CrowncountJobsDelayed
        expr: max by (job, namespace) (crowncount_job_oldest_age_seconds{job="crowncount"}) > 6 * 3600
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A job has been unfinished for over 6 hours.
      - alert: CrowncountJobsFailing
        # A few failures are normal: users submit damaged files.
        expr: >-
          sum by (namespace) (increase(crowncount_tasks_ended_total{job=~"crowncount(-jobs)?",kind="job",state="failed"}[1h]))
          > clamp_min(0.2 * sum by (namespace) (increase(crowncount_tasks_ended_total{job=~"crowncount(-jobs)?",kind="job"}[1h])), 4)
        labels: {severity: warning}
        annotations:
          summary: In the last hour, over 4 jobs and over a fifth of all jobs have failed.
