"""Totals each account's payments on the day before the fire, so a backfill processes the correct day."""

import datetime
import json
import os
import subprocess
import sys

from pyspark.sql import SparkSession, functions

fire_date = datetime.date.fromisoformat(os.environ["SHARDJOB_FIRE_TIME"][:10])
day = fire_date - datetime.timedelta(days=1)

spark = SparkSession.builder.appName(os.environ["SHARDJOB_RUN_ID"]).getOrCreate()
payments = spark.read.csv(sys.argv[1], header=True, schema="day DATE, account STRING, cents LONG")
totals = payments.where(functions.col("day") == day).groupBy("account").sum("cents").collect()
spark.stop()

result = json.dumps(dict(sorted(totals)))
print("totals for", day, result)
subprocess.run([os.environ["SHARDJOB_CTL"], "output", result], check=True)
