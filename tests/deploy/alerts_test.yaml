# For `promtool test rules`: each alert fires when it should, and not just below its threshold.
rule_files: [../../helm/crowncount/files/alerts.yaml]
tests:
  - name: a busy, healthy service
    interval: 1m
    input_series:
      - {series: 'up{job="crowncount",instance="a"}', values: 1x60}
      - {series: 'crowncount_ready{job="crowncount",instance="a"}', values: 0x3 1x56}
      - {series: 'crowncount_requests_total{job="crowncount",instance="a",status="200"}', values: 0+1000x60}
      - {series: 'crowncount_requests_total{job="crowncount",instance="a",status="415"}', values: 0+500x60}
      - {series: 'crowncount_requests_total{job="crowncount",instance="a",status="503"}', values: 0+10x60}
      - {series: 'crowncount_request_duration_seconds_bucket{job="crowncount",le="5.0"}', values: 0+995x60}
      - {series: 'crowncount_request_duration_seconds_bucket{job="crowncount",le="7.5"}', values: 0+1000x60}
      - {series: 'crowncount_request_duration_seconds_bucket{job="crowncount",le="+Inf"}', values: 0+1000x60}
      - {series: 'crowncount_gpu_utilization_ratio{job="crowncount",instance="a",device="gpu0"}', values: 0.99x60}
      - {series: 'crowncount_queue_wait_seconds_sum{job="crowncount",instance="a",device="gpu0"}', values: 0+20x60}
      - {series: 'crowncount_queue_wait_seconds_count{job="crowncount",instance="a",device="gpu0"}', values: 0+1000x60}
      - {series: 'crowncount_engine_starts_total{job="crowncount",instance="a",device="gpu0"}', values: 1x30 2x29}
      - {series: 'crowncount_unfinished_tasks{job="crowncount",instance="a",kind="job"}', values: 0x10 9x49}
      - {series: 'crowncount_workers{job="crowncount",instance="a",work="jobs"}', values: 0x20 2x39}
      - {series: 'crowncount_job_oldest_age_seconds{job="crowncount",instance="a"}', values: 0+60x60}
      - {series: 'crowncount_tasks_ended_total{job="crowncount-jobs",kind="job",state="done"}', values: 0+10x60}
      - {series: 'crowncount_tasks_ended_total{job="crowncount-jobs",kind="job",state="failed"}', values: 0+2x60}
    promql_expr_test:
      - {expr: 'ALERTS{alertstate="firing"}', eval_time: 4m, exp_samples: []}
      - {expr: ALERTS, eval_time: 45m, exp_samples: []}

  - name: overload
    interval: 1m
    input_series:
      - {series: 'crowncount_ready{job="crowncount",instance="a"}', values: 1x60}
      - {series: 'crowncount_requests_total{job="crowncount",instance="a",status="200"}', values: 0+1000x60}
      - {series: 'crowncount_requests_total{job="crowncount",instance="a",status="503"}', values: 0+20x60}
      - {series: 'crowncount_request_duration_seconds_bucket{job="crowncount",le="5.0"}', values: 0+985x60}
      - {series: 'crowncount_request_duration_seconds_bucket{job="crowncount",le="7.5"}', values: 0+1000x60}
      - {series: 'crowncount_request_duration_seconds_bucket{job="crowncount",le="+Inf"}', values: 0+1000x60}
      - {series: 'crowncount_gpu_utilization_ratio{job="crowncount",instance="a",device="gpu0"}', values: 0.9x60}
      - {series: 'crowncount_queue_wait_seconds_sum{job="crowncount",instance="a",device="gpu0"}', values: 0+2000x60}
      - {series: 'crowncount_queue_wait_seconds_count{job="crowncount",instance="a",device="gpu0"}', values: 0+1000x60}
    alert_rule_test:
      - {alertname: CrowncountSlow, eval_time: 4m}
      - alertname: CrowncountSlow
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: crowncount, severity: warning}
            exp_annotations: {summary: More than 1 in 100 detections take over 5 s.}
      - alertname: CrowncountErrors
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: crowncount, severity: critical}
            exp_annotations: {summary: More than 1 in 100 detections fail or are rejected.}
      - alertname: CrowncountGpuSaturated
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: crowncount, instance: a, device: gpu0, severity: warning}
            exp_annotations: {summary: "gpu0 on a is over 80% busy, and requests wait for it."}
      - alertname: CrowncountQueueing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: crowncount, severity: warning}
            exp_annotations: {summary: "Requests wait over 1 s for the engine, on average."}

  - name: one replica of two never becomes ready, and then the other vanishes
    interval: 1m
    input_series:
      - {series: 'crowncount_ready{job="crowncount",instance="a"}', values: 0x60}
      - {series: 'crowncount_ready{job="crowncount",instance="b"}', values: 1x40 stale}
      - {series: 'crowncount_engine_starts_total{job="crowncount",instance="b",device="cpu"}', values: 1x5 2x5 3x5}
    alert_rule_test:
      - {alertname: CrowncountReplicaNotReady, eval_time: 20m}
      - {alertname: CrowncountNotReady, eval_time: 40m}
      - alertname: CrowncountEngineRestarting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: crowncount, instance: b, device: cpu, severity: warning}
            exp_annotations: {summary: The engine for cpu on b restarts repeatedly.}
      - alertname: CrowncountReplicaNotReady
        eval_time: 31m
        exp_alerts:
          - exp_labels: {job: crowncount, instance: a, severity: warning}
            exp_annotations: {summary: a has not been ready for 30 minutes.}
      - alertname: CrowncountNotReady
        eval_time: 47m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "No replica is ready, or none can be scraped."}

  - name: the database fails briefly, and later permanently
    interval: 1m
    input_series:
      - {series: 'crowncount_database_failures_total{job="crowncount",instance="a"}', values: 0x4 5x4 125+120x10}
    alert_rule_test:
      - {alertname: CrowncountDatabaseFailing, eval_time: 7m}
      - alertname: CrowncountDatabaseFailing
        eval_time: 13m
        exp_alerts:
          - exp_labels: {job: crowncount, severity: critical}
            exp_annotations: {summary: "The database cannot be reached, or is full."}

  - name: jobs fail on the last worker, which then stops
    interval: 1m
    input_series:
      - {series: 'crowncount_unfinished_tasks{job="crowncount",instance="a",kind="job"}', values: 9x60}
      - {series: 'crowncount_workers{job="crowncount",instance="a",work="jobs"}', values: 1x10 0x49}
      - {series: 'crowncount_job_oldest_age_seconds{job="crowncount",instance="a"}', values: 21000+60x60}
      - {series: 'crowncount_tasks_ended_total{job="crowncount-jobs",kind="job",state="done"}', values: 0+1x10}
      - {series: 'crowncount_tasks_ended_total{job="crowncount-jobs",kind="job",state="failed"}', values: 0+1x10}
    alert_rule_test:
      - {alertname: CrowncountJobsFailing, eval_time: 3m}
      - {alertname: CrowncountJobsDelayed, eval_time: 12m}
      - {alertname: CrowncountNoJobWorker, eval_time: 35m}
      - alertname: CrowncountJobsFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations: {summary: "In the last hour, over 4 jobs and over a fifth of all jobs have failed."}
      - alertname: CrowncountJobsDelayed
        eval_time: 17m
        exp_alerts:
          - exp_labels: {job: crowncount, severity: warning}
            exp_annotations: {summary: A job has been unfinished for over 6 hours.}
      - alertname: CrowncountNoJobWorker
        eval_time: 42m
        exp_alerts:
          - exp_labels: {job: crowncount, severity: critical}
            exp_annotations: {summary: "Jobs are waiting, and no worker is running."}
