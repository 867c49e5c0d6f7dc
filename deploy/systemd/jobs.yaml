# After an edit, run "systemctl reload shardjob".
jobs:
  - name: hello
    description: Runs only when it is triggered. Replace it with your own jobs.
    shell: echo hello
