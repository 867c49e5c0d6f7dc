# goreleaser release --snapshot --clean
version: 2
project_name: shardjob

builds:
  - main: ./cmd/shardjob
    env: [CGO_ENABLED=0]
    flags: [-trimpath, -buildvcs=true]
    ldflags: [-s -w] # the Go toolchain records the version and the commit
    targets: [linux_amd64, linux_arm64, darwin_amd64, darwin_arm64, windows_amd64]

archives:
  - formats: [tar.gz]
    format_overrides: [{goos: windows, formats: [zip]}]
    files: [LICENSE, README.md, CHANGELOG.md, docs/*.md, docs/*.png, examples/jobs.yaml]

nfpms:
  - formats: [deb]
    description: Runs sharded, scheduled jobs from a YAML file
    maintainer: Shardjob developers
    homepage: https://github.com/shardjob/shardjob
    license: Apache-2.0
    section: admin
    contents:
      - {src: deploy/systemd/shardjob.service, dst: /usr/lib/systemd/system/shardjob.service}
      - {src: deploy/systemd/shardjob.sysusers, dst: /usr/lib/sysusers.d/shardjob.conf}
      - {src: deploy/systemd/jobs.yaml, dst: /etc/shardjob/jobs.yaml, type: config|noreplace}
      - {src: deploy/systemd/environment, dst: /etc/shardjob/environment, type: config|noreplace, file_info: {mode: 0600}}
      - {src: LICENSE, dst: /usr/share/doc/shardjob/copyright}
    scripts:
      postinstall: deploy/systemd/postinstall.sh
      preremove: deploy/systemd/preremove.sh
