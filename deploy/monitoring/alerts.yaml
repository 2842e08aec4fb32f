groups:
  - name: trialflow
    rules:
      - alert: TrialflowDown
        expr: max(trialflow_healthy) == 0 or absent(trialflow_healthy)
        for: 2m
        annotations: { summary: 'No gateway reaches both Temporal and a worker.' }
      - alert: TrialflowHostClosed
        expr: trialflow_admitting == 0
        for: 15m
        annotations: { summary: 'A host is drained, short of disk, or cannot make sandboxes.' }
      - alert: TrialflowPolicyFailing
        expr: sum(trialflow_live_trials{doing="retrying"}) / sum(trialflow_live_trials) > 0.1
        for: 3m
        annotations: { summary: 'Over a tenth of the live trials are retrying a model call.' }
      - alert: TrialflowTrialsFailing
        expr: sum(rate(trialflow_trials_total{status="failed"}[15m])) / sum(rate(trialflow_trials_total[15m])) > 0.05
        for: 10m
        annotations: { summary: 'Over 5% of the results have no reward.' }
      - alert: TrialflowTrialStuck
        expr: max by (doing) (trialflow_longest_seconds) > 1800
        for: 1m
        annotations: { summary: 'A trial has been at one thing for half an hour.' }
      - alert: TrialflowQueueStalled
        expr: max(trialflow_open_trials{status="queued"}) > 0 and sum(rate(trialflow_queue_seconds_count[30m])) == 0
        for: 10m
        annotations: { summary: 'Trials are waiting, and none has got a slot.' }
