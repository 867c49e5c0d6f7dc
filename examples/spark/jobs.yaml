# In this directory: shardjob run jobs.yaml
jobs:
  - name: totals
    cron: "0 3 * * *"
    timeout: 1h
    # For a cluster, change --master and keep the client deploy mode: the driver then runs here,
    # with the run's facts, and ends with its attempt.
    shell: >-
      spark-submit --master 'local[1]' --conf spark.ui.enabled=false
      totals.py payments.csv
