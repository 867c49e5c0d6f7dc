# In this directory: shardjob run jobs.yaml
jobs:
  - name: statements
    cron: "* * * * *"
    shards: 3
    timeout: 10m
    retry: {max: 2, delay: 10s}
    shell: python3 -u statements.py accounts.txt
