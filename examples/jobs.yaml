# yaml-language-server: $schema=../jobfile/schema.json
#
#   shardjob run examples/jobs.yaml
#
# Then, in another terminal: shardjob jobs, shardjob logs report, shardjob trigger nightly --wait.

jobs:
  - name: report
    description: Four items, every five seconds
    cron: "*/5 * * * * *"
    shards: 4
    timeout: 1m
    retry: {max: 3, delay: 10s}
    shell: echo "item $SHARDJOB_ITEM of $SHARDJOB_COUNT"

  - name: summary
    description: Starts once all items of the report have succeeded
    cron: "*/15 * * * * *"
    depends_on: [report]
    wait_timeout: 10s
    shell: echo "the report for $SHARDJOB_FIRE_TIME is complete"

  - name: flaky
    description: Fails once and is retried; runs only when triggered
    retry: {max: 2, delay: 1s}
    shell: |
      echo "attempt $SHARDJOB_ATTEMPT"
      [ "$SHARDJOB_ATTEMPT" -gt 1 ]

workflows:
  - name: nightly
    cron: "0 2 * * *"
    time_zone: Europe/Berlin
    steps:
      - name: plan
        shell: |
          "$SHARDJOB_CTL" output "batch-$SHARDJOB_FIRE_UNIX"
      - name: extract
        after: [plan]
        shards: 4
        shell: echo "extracting part $SHARDJOB_ITEM of $SHARDJOB_OUTPUT_PLAN"
      - name: load
        after: [extract]
        shell: echo loaded
      - name: notify
        when: failure
        shell: echo "$SHARDJOB_FAILED_STEP failed"
