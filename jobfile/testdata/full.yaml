# Every key of a job, every type of task, and every section.
x-defaults: &defaults
  time_zone: Europe/Berlin
  timeout: 1m
  shards: 2

pools: {warehouse: 3, mail: 1}

jobs:
  - <<: *defaults
    name: everything
    description: Отчёт 报表
    renamed_from: anything
    paused: true
    cron: "0 6 * * MON-FRI"
    start: 2027-01-01
    end: 2099-12-31
    exclude: [2027-12-25, 2027-12-27..2027-12-31]
    jitter: 30s
    shards: 4
    placement: {strategy: average, selector: zone=eu, static: {0: db-1}}
    parameter: full
    item_parameters: {0: north, 1: south}
    misfire: run-all
    misfire_grace: 2m
    misfire_backlog: 10
    retry: {max: 3, delay: 10s, factor: 1.5, max_delay: 1h, jitter: 0.25}
    at_most_once: true
    crash_limit: 5
    priority: high
    max_concurrent: 2
    pool: warehouse
    overlap: allow
    max_overlap: 3
    pause_after_failures: 5
    history: 50
    deadline: "08:30"
    dates: {day: yesterday, month: {offset: first day of last month, format: yyyyMM}}
    annotations: {team: billing}
    depends_on:
      - ping
      - any_of:
          - {job: nightly.load, window: yesterday, all: true}
          - {job: import, window: last 90m, remote: true}
    wait_timeout: 2h
    supersede: true
    shell:
      script: |
        echo one
        echo two
      dir: /srv
      env: {LEVEL: 3}
      secrets: {KEY: {env: API_KEY}}
  - {name: ping, retry: 2, http: "https://example.com/ping"}
  - {name: announce, start_on: nightly, shell: ./announce.sh}
  - {name: tidy, exec: [find, /srv/tmp, -delete]}
  - {name: render, container: {image: busybox, cpus: 0.5, memory: 512m}}
  - {name: consumers, continuous: true, shards: 8, placement: {strategy: load}, retry: {delay: 5s}, exec: ./consume}
  - {name: refresh, cron: "@hourly", broadcast: true, overlap: cancel, shell: ./refresh.sh}
  - {name: poll, fixed_delay: 10s, http: "https://example.com/poll"}
  - name: overdue
    sql:
      driver: postgres
      dsn: {file: /run/secrets/dsn}
      query: SELECT id FROM invoices WHERE due < $1
      args: [fire_time]
      mail:
        smtp: &smtp {host: mail.example.com, from: jobs@example.com}
        to: [finance@example.com]

workflows:
  - name: nightly
    cron: "@daily"
    on_failure: end
    output: load
    steps:
      - {name: extract, remote: true}
      - {name: load, after: [extract], pool: warehouse, shell: ./load.sh}
      - {name: publish, after: [load], workflow: publishing, remote: true}
      - {name: index, for_each: load, shards: 4, shell: ./index.sh}
      - {name: archive, if: {step: extract, output: month-end}, shell: ./archive.sh}
      - {name: clean, when: always, shell: ./clean.sh}

queues:
  - name: orders
    description: Unpaid orders
    paused: true
    annotations: {team: shop}
    shards: 8
    placement: {selector: zone=eu}
    concurrency: 100
    timeout: 30s
    retry: {max: 5, factor: 2}
    crash_limit: 4
    max_failed: 500
    misfire: skip
    misfire_grace: 1h
    misfire_backlog: 20
    http: https://example.com/expire

alerts:
  - {name: ops, kinds: [failure, missed], jobs: ["night*"], repeat: 1h, late: 10m, mail: {smtp: *smtp, to: [ops@example.com]}}
  - {name: chat, webhook: {url: {env: SLACK_URL}, format: slack}}

history: {driver: sqlite, file: runs.db}
