#!/bin/sh
# Stops the service when the package is removed. Its data in /var/lib/shardjob stays.
set -e
if [ "$1" = remove ] && [ -d /run/systemd/system ]; then
	systemctl disable --now shardjob.service
fi
