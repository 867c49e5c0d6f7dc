version: "2"

run:
  tests: true

linters:
  default: standard
  enable:
    - bodyclose
    - copyloopvar
    - depguard
    - durationcheck
    - errorlint
    - misspell
    - nilnesserr
    - nolintlint
    - rowserrcheck
    - unconvert
  settings:
    # The layers of docs/architecture.md, from the last to the first. Each rule denies the packages of its layer to every
    # file outside that layer and the later ones. A package that no rule lists is in the first layer, the model, with the
    # small helpers: it can import no other layer. Test files can import any.
    depguard:
      rules:
        tests:
          files:
            - &tests "!${config-path}/{internal/testing,task/internal/tasktest,bench,docs,monitoring}/**"
            - "!$test"
          deny:
            - pkg: github.com/shardjob/shardjob/internal/testing
            - pkg: github.com/shardjob/shardjob/task/internal/tasktest
        application:
          files:
            - &application "!${config-path}/{jobfile,cmd,examples}/**"
            - *tests
            - "!$test"
          deny:
            - pkg: github.com/shardjob/shardjob/jobfile
            - pkg: github.com/shardjob/shardjob/cmd
        integrations:
          files:
            - &integrations "!${config-path}/{alert,console,history,otel,runlog,shardjobtest,standalone,task,internal/mailer}/**"
            - *application
            - *tests
            - "!$test"
          deny:
            - pkg: github.com/shardjob/shardjob/alert
            - pkg: github.com/shardjob/shardjob/console
            - pkg: github.com/shardjob/shardjob/history
            - pkg: github.com/shardjob/shardjob/otel
            - pkg: github.com/shardjob/shardjob/runlog
            - pkg: github.com/shardjob/shardjob/shardjobtest
            - pkg: github.com/shardjob/shardjob/standalone
            - pkg: github.com/shardjob/shardjob/task
            - pkg: github.com/shardjob/shardjob/internal/mailer
        job-kinds:
          files:
            - &job-kinds "!${config-path}/{dataflow,fanout,timer,workflow}/**"
            - *integrations
            - *application
            - *tests
            - "!$test"
          deny:
            - pkg: github.com/shardjob/shardjob/dataflow
            - pkg: github.com/shardjob/shardjob/fanout
            - pkg: github.com/shardjob/shardjob/timer
            - pkg: github.com/shardjob/shardjob/workflow
        api:
          files:
            - &api "!${config-path}/{*.go,admin/**,internal/backup/**,internal/deadlines/**,internal/fanoutstore/**,internal/rename/**,internal/timerstore/**,internal/workflowstore/**}"
            - *job-kinds
            - *integrations
            - *application
            - *tests
            - "!$test"
          deny:
            - pkg: github.com/shardjob/shardjob$
            - pkg: github.com/shardjob/shardjob/admin
            - pkg: github.com/shardjob/shardjob/internal/backup
            - pkg: github.com/shardjob/shardjob/internal/deadlines
            - pkg: github.com/shardjob/shardjob/internal/fanoutstore
            - pkg: github.com/shardjob/shardjob/internal/rename
            - pkg: github.com/shardjob/shardjob/internal/timerstore
            - pkg: github.com/shardjob/shardjob/internal/workflowstore
        engine:
          files:
            - &engine "!${config-path}/internal/{engine,hooks,status}/**"
            - *api
            - *job-kinds
            - *integrations
            - *application
            - *tests
            - "!$test"
          deny:
            - pkg: github.com/shardjob/shardjob/internal/engine
            - pkg: github.com/shardjob/shardjob/internal/hooks
            - pkg: github.com/shardjob/shardjob/internal/status
        coordination:
          files:
            - &coordination "!${config-path}/{election,failover,internal/controller,internal/follow}/**"
            - *engine
            - *api
            - *job-kinds
            - *integrations
            - *application
            - *tests
            - "!$test"
          deny:
            - pkg: github.com/shardjob/shardjob/election
            - pkg: github.com/shardjob/shardjob/failover
            - pkg: github.com/shardjob/shardjob/internal/controller
            - pkg: github.com/shardjob/shardjob/internal/follow
        storage:
          files:
            - &storage "!${config-path}/registry/**"
            - *coordination
            - *engine
            - *api
            - *job-kinds
            - *integrations
            - *application
            - *tests
            - "!$test"
          deny:
            - pkg: github.com/shardjob/shardjob/registry
        transport:
          files:
            - &transport "!${config-path}/internal/etcdkv/**"
            - *storage
            - *coordination
            - *engine
            - *api
            - *job-kinds
            - *integrations
            - *application
            - *tests
            - "!$test"
          deny:
            - pkg: github.com/shardjob/shardjob/internal/etcdkv
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets:
      - std-error-handling

formatters:
  enable:
    - gofmt

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
