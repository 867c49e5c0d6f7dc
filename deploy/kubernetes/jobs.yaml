# The job file of deployment.yaml and of cluster.yaml. After an edit, restart the pods with "kubectl rollout restart".
apiVersion: v1
kind: ConfigMap
metadata:
  name: shardjob-jobs
data:
  jobs.yaml: |
    jobs:
      - name: check
        cron: "@every 1m"
        retry: 3
        http: http://127.0.0.1:8080/readyz
