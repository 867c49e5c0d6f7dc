"""Sends each of this item's accounts a statement, and resumes after a failure or a crash."""

import os
import subprocess
import sys
import zlib

env = os.environ
item, count = int(env["SHARDJOB_ITEM"]), int(env["SHARDJOB_COUNT"])


def owns(key):
    """The same split as Shard.Owns in Go."""
    return zlib.crc32(key.encode()) % count == item


def send_to_runner(verb, value):
    """Returns once the runner has the value; for a checkpoint, once etcd has it."""
    subprocess.run([env["SHARDJOB_CTL"], verb, value], check=True)


with open(sys.argv[1], encoding="utf-8") as file:
    accounts = sorted(filter(owns, file.read().split()))

# A checkpoint outlives its run, so one from an earlier run is ignored.
resuming = env["SHARDJOB_CHECKPOINT_RUN_ID"] == env["SHARDJOB_RUN_ID"]
last_account = env["SHARDJOB_CHECKPOINT"] if resuming else ""

for account in accounts:
    if account > last_account:
        print("statement for", account, "at", env["SHARDJOB_FIRE_TIME"])
        send_to_runner("checkpoint", account)

send_to_runner("output", str(len(accounts)))
