package jobfile

import (
	"time"

	"github.com/shardjob/shardjob/alert"
	"github.com/shardjob/shardjob/alert/mail"
	"github.com/shardjob/shardjob/task"
)

// These types define the file's grammar for both the decoder and the schema. Tags other than yaml:
//
//	doc   the description in the JSON Schema
//	enum  the allowed values
//	is    "required" for a mandatory key, "short" for the key that is set by a value given
//	      instead of the whole mapping, "positive" where the Go API would treat 0 as a
//	      nonzero default, and a pathKind for a file system path

type fileSpec struct {
	Jobs      []jobSpec      `yaml:"jobs" doc:"Jobs, each with one task."`
	Workflows []workflowSpec `yaml:"workflows" doc:"Graphs of steps."`
	Queues    []queueSpec    `yaml:"queues" doc:"Timer queues, each with one task that handles the timers that are set at run time."`
	Pools     map[string]int `yaml:"pools" doc:"The size of each pool, by name: how many tasks of its jobs run at once in the namespace."`
	Alerts    []alertSpec    `yaml:"alerts" doc:"Alert routes for jobs of the namespace that fail or do not run."`
	History   *historySpec   `yaml:"history" doc:"An SQL archive of every run in the namespace."`
}

type commonSpec struct {
	Name        string              `yaml:"name" is:"required" doc:"Letters, digits, '.', '_' and '-'."`
	Description string              `yaml:"description" doc:"Shown to operators."`
	Paused      bool                `yaml:"paused" doc:"Start paused. It applies once: an operator's resume outlives every restart and deploy."`
	Parameter   string              `yaml:"parameter" doc:"SHARDJOB_PARAMETER. Stored unencrypted in etcd."`
	Timeout     time.Duration       `yaml:"timeout" doc:"The timeout of each attempt, or of a workflow's whole run. Default: none."`
	Priority    string              `yaml:"priority" enum:"lowest low normal high highest" doc:"Orders runs that wait for a slot."`
	Placement   placementSpec       `yaml:"placement" doc:"The instances to which items are assigned. Default: balanced over all."`
	CrashLimit  int                 `yaml:"crash_limit" is:"positive" doc:"The number of runner crashes after which a run fails. Default: 3."`
	History     int                 `yaml:"history" is:"positive" doc:"The number of fires that the ledger retains. Default: the namespace's setting."`
	Annotations map[string]string   `yaml:"annotations" doc:"Stored with the settings, for tools."`
	DependsOn   []conditionSpec     `yaml:"depends_on" doc:"Jobs that must have succeeded before a run starts."`
	WaitTimeout time.Duration       `yaml:"wait_timeout" is:"positive" doc:"The timeout of the wait for depends_on. Default: 24h."`
	Supersede   bool                `yaml:"supersede" doc:"Skip a run that still waits for depends_on once a newer fire is due."`
	Deadline    string              `yaml:"deadline" doc:"When each fire must have succeeded, or else an alert is sent: a time of day such as 06:00, or a duration after the fire."`
	Dates       map[string]dateSpec `yaml:"dates" doc:"Business dates by name, for SHARDJOB_DATE_<NAME>. Steps inherit those of their workflow."`
}

type scheduleSpec struct {
	Cron        string        `yaml:"cron" doc:"The schedule, in quotes. Default: only when triggered."`
	TimeZone    string        `yaml:"time_zone" doc:"An IANA name such as Europe/Berlin. Default: that of start_on, or UTC."`
	Start       string        `yaml:"start" doc:"No fire before this date or time, which is in time_zone."`
	End         string        `yaml:"end" doc:"No fire after this date or time. A date includes its whole day."`
	Exclude     []string      `yaml:"exclude" doc:"Dates without fires, as 2027-12-25 or 2027-12-24..2027-12-26."`
	Jitter      time.Duration `yaml:"jitter" doc:"The upper bound of a constant, per-job delay of every fire."`
	misfireSpec `yaml:",inline"`

	StartOn            *upstreamSpec `yaml:"start_on" doc:"Instead of cron: the job whose success starts a fire, with the same fire time."`
	FixedDelay         time.Duration `yaml:"fixed_delay" is:"positive" doc:"Instead of cron: the delay from the end of an item's run to the start of its next."`
	Overlap            string        `yaml:"overlap" enum:"wait cancel allow" doc:"The policy for a fire that is due while the item's last run is open. Default: wait."`
	MaxOverlap         int           `yaml:"max_overlap" is:"positive" doc:"The maximum number of an item's concurrent runs under overlap: allow. Default: 10."`
	PauseAfterFailures int           `yaml:"pause_after_failures" doc:"The number of consecutive failed fires after which the job is paused. Default: never."`
}

type misfireSpec struct {
	Misfire        string        `yaml:"misfire" enum:"run-once run-all skip" doc:"The policy for fires that could not start on time. Default: run-once."`
	MisfireGrace   time.Duration `yaml:"misfire_grace" is:"positive" doc:"The maximum lateness at which misfire: skip still starts a fire. Default: 1m."`
	MisfireBacklog int           `yaml:"misfire_backlog" is:"positive" doc:"The maximum number of missed fires that misfire: run-all runs. Default: 1000."`
}

type executionSpec struct {
	Shards         *int           `yaml:"shards" doc:"The number of items. Default: 1."`
	ItemParameters map[int]string `yaml:"item_parameters" doc:"SHARDJOB_ITEM_PARAMETER, by item."`
	Retry          *retrySpec     `yaml:"retry" doc:"The retry policy for failed attempts. Default: no retries."`
	AtMostOnce     bool           `yaml:"at_most_once" doc:"Do not repeat a run that a crash or a drain interrupted."`
	MaxConcurrent  int            `yaml:"max_concurrent" doc:"The maximum number of concurrently running items in the cluster. Default: all."`
	Pool           string         `yaml:"pool" doc:"One of the top-level pools. Each attempt needs one of its permits."`
	Task           taskSpec
}

// taskSpec expands to one key for each of the [Types].
type taskSpec struct {
	Type string
	Task task.Task
}

type jobSpec struct {
	commonSpec    `yaml:",inline"`
	scheduleSpec  `yaml:",inline"`
	executionSpec `yaml:",inline"`
	RenamedFrom   string `yaml:"renamed_from" doc:"The job's previous name, whose pause, overrides, cursors, checkpoints and history it takes over."`
	Continuous    bool   `yaml:"continuous" doc:"Instead of cron: run each item's task for as long as a runner holds the item, and restart it when it exits."`
	Broadcast     bool   `yaml:"broadcast" doc:"Instead of shards: run each fire once on every runner that has the job and matches its selector."`
}

type workflowSpec struct {
	commonSpec   `yaml:",inline"`
	scheduleSpec `yaml:",inline"`
	RenamedFrom  string     `yaml:"renamed_from" doc:"The workflow's previous name, whose state and history it takes over, with those of its steps."`
	Steps        []stepSpec `yaml:"steps" is:"required" doc:"The steps, in any order."`
	OnFailure    string     `yaml:"on_failure" enum:"continue end" doc:"Whether other branches continue after a step has failed. Default: continue."`
	Output       string     `yaml:"output" doc:"The step whose output is the workflow's own."`
	Inputs       []string   `yaml:"inputs" doc:"Steps of calling workflows in other files, whose outputs its SQL binds."`
}

type stepSpec struct {
	commonSpec    `yaml:",inline"`
	executionSpec `yaml:",inline"`
	After         []string    `yaml:"after" doc:"The steps that must have ended first. Default: those that if and for_each name."`
	When          string      `yaml:"when" enum:"success failure always" doc:"The outcome of the steps in after on which this step runs. Default: success."`
	If            *branchSpec `yaml:"if" doc:"Run the step only if an earlier step has a given output."`
	ForEach       string      `yaml:"for_each" doc:"An earlier step whose output is a JSON array. The task runs once for each element, with it as SHARDJOB_TASK."`
	Workflow      string      `yaml:"workflow" doc:"A workflow to run, instead of a task."`
	Remote        bool        `yaml:"remote" doc:"Another service registers this step, or the workflow that it runs."`
}

type upstreamSpec struct {
	Job    string `yaml:"job" is:"short,required" doc:"A job, a workflow, or a step as workflow.step."`
	Remote bool   `yaml:"remote" doc:"The job is not in this file or its directory."`
}

type branchSpec struct {
	Step   string `yaml:"step" is:"required" doc:"An earlier step."`
	Output string `yaml:"output" is:"required" doc:"The output for which this step runs. It is compared as text."`
}

type queueSpec struct {
	Name        string              `yaml:"name" is:"required" doc:"Letters, digits, '.', '_' and '-'. It is also the name of the queue's job."`
	Description string              `yaml:"description" doc:"Shown to operators."`
	Paused      bool                `yaml:"paused" doc:"Start paused. It applies once: an operator's resume outlives every restart and deploy."`
	Annotations map[string]string   `yaml:"annotations" doc:"Stored with the settings, for tools."`
	Shards      int                 `yaml:"shards" is:"positive" doc:"The number of items, and so of runners that share the timers, up to 64. Default: 16."`
	Placement   placementSpec       `yaml:"placement" doc:"The instances to which items are assigned. Default: balanced over all."`
	Concurrency int                 `yaml:"concurrency" is:"positive" doc:"The maximum number of the queue's concurrent tasks on each runner. Default: 32."`
	Timeout     time.Duration       `yaml:"timeout" doc:"The timeout of each attempt. Default: none."`
	Retry       *retrySpec          `yaml:"retry" doc:"The retry policy for failed attempts. Default: no retries."`
	CrashLimit  int                 `yaml:"crash_limit" is:"positive" doc:"The number of runner crashes after which a run fails, at least 2. Default: 3."`
	MaxFailed   int                 `yaml:"max_failed" is:"positive" doc:"The number of failed timers that the queue keeps. Default: 10000."`
	Dates       map[string]dateSpec `yaml:"dates" doc:"Business dates by name, for SHARDJOB_DATE_<NAME>, in each timer's zone."`
	misfireSpec `yaml:",inline"`
	Task        taskSpec
}

type dateSpec struct {
	Offset string `yaml:"offset" is:"short" doc:"Such as yesterday, 3 days ago, or first day of last month. Default: the fire time."`
	Format string `yaml:"format" doc:"Such as yyyyMMdd, %Y%m%d, rfc3339 or unix. Default: yyyy-MM-dd."`
}

type retrySpec struct {
	Max      int           `yaml:"max" is:"short" doc:"The number of retries after the first attempt. Required, except in a continuous job."`
	Delay    time.Duration `yaml:"delay" is:"positive" doc:"The delay before the first retry. Default: 1s."`
	Factor   float64       `yaml:"factor" is:"positive" doc:"Multiplies the delay for each further retry. Default: 1."`
	MaxDelay time.Duration `yaml:"max_delay" is:"positive" doc:"The maximum delay. Default: 1h."`
	Jitter   float64       `yaml:"jitter" doc:"The fraction of each delay, from 0 to 1, that may be subtracted at random."`
}

type placementSpec struct {
	Strategy string         `yaml:"strategy" enum:"balanced average odevity round-robin rotate load" doc:"Default: balanced."`
	Selector string         `yaml:"selector" doc:"Only instances whose labels match, as in zone=eu,!spot."`
	Static   map[int]string `yaml:"static" doc:"Pins items to an instance id or a host name."`
}

// conditionSpec is satisfied when Job has succeeded, or when AnyOf or AllOf is satisfied.
type conditionSpec struct {
	Job    string          `yaml:"job" is:"short" doc:"A job, a workflow, or a step as workflow.step."`
	Window string          `yaml:"window" doc:"same fire (the default), this hour, today, yesterday, last week, last month, or as last 90m."`
	All    bool            `yaml:"all" doc:"Require every fire in the window instead of at least one."`
	Remote bool            `yaml:"remote" doc:"The job is not in this file or its directory."`
	AnyOf  []conditionSpec `yaml:"any_of" doc:"Instead of job: conditions of which at least one must hold."`
	AllOf  []conditionSpec `yaml:"all_of" doc:"Instead of job: conditions that must all hold."`
}

type alertSpec struct {
	Name     string        `yaml:"name" is:"required" doc:"The name under which etcd stores the route's ledger position."`
	On       []alert.Kind  `yaml:"kinds" enum:"failure timeout recovery workflow failover missed deadline paused gap" doc:"Default: all."`
	Jobs     []string      `yaml:"jobs" doc:"Job names, in which * is a wildcard. Default: all; in a directory, those of this file."`
	Repeat   time.Duration `yaml:"repeat" is:"positive" doc:"The interval during which repeated alerts are grouped into one. Default: 15m."`
	Late     time.Duration `yaml:"late" is:"positive" doc:"The lateness at which a fire counts as missed. Default: 5m."`
	OmitLogs bool          `yaml:"omit_logs" doc:"Keeps the last lines of a failed attempt's log out of this route's alerts."`
	Mail     *mailSpec     `yaml:"mail" doc:"Sends mail."`
	Webhook  *webhookSpec  `yaml:"webhook" doc:"Posts to a webhook."`

	receiver alert.Receiver // nil until its secrets are read
}

type mailSpec struct {
	SMTP mail.SMTP `yaml:"smtp" is:"required" doc:"The server and the sender."`
	To   []string  `yaml:"to" is:"required" doc:"The recipients' addresses."`
}

type webhookSpec struct {
	URL     task.Secret            `yaml:"url" is:"required" doc:"A secret reference to the webhook's URL."`
	Format  string                 `yaml:"format" enum:"json slack dingtalk wecom feishu lark" doc:"Default: detected from the URL, else json."`
	Secret  task.Secret            `yaml:"secret" doc:"Signs each request, for json, dingtalk, feishu and lark."`
	Headers map[string]task.Secret `yaml:"headers" doc:"Added to each request."`
	CAFile  string                 `yaml:"ca_file" is:"path" doc:"The certificates to trust. Default: the system's."`
}

type historySpec struct {
	Driver string      `yaml:"driver" is:"required" enum:"postgres mysql sqlite" doc:"mysql is also for MariaDB."`
	DSN    task.Secret `yaml:"dsn" doc:"A secret reference to the connection string."`
	File   string      `yaml:"file" is:"path" doc:"Instead of dsn, for sqlite: the database's path."`
	Table  string      `yaml:"table" doc:"Default: shardjob_runs."`
	Name   string      `yaml:"name" doc:"The name under which etcd stores the archive's ledger position; unique per database. Default: history."`

	dsn string // empty until the secret is read
}
