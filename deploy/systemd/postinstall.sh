#!/bin/sh
# Creates the service's user, and restarts the service if it was running before an upgrade.
set -e
if command -v systemd-sysusers >/dev/null; then
	systemd-sysusers shardjob.conf
fi
if [ -d /run/systemd/system ]; then
	systemctl daemon-reload
	systemctl try-restart shardjob.service
fi
