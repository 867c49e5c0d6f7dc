# CGO_ENABLED=0 go build ./cmd/shardjob && podman build --tag shardjob .
#
# The binary includes time zones and root certificates, so http and sql tasks need no base image. For shell and exec
# tasks, set BASE to an image that has /bin/sh.
ARG BASE=scratch
FROM $BASE
COPY shardjob /usr/local/bin/shardjob
USER 65532:65532
WORKDIR /var/lib/shardjob
ENV HOME=/var/lib/shardjob SHARDJOB_DATA_DIR=/var/lib/shardjob/data
ENTRYPOINT ["/usr/local/bin/shardjob"]
CMD ["run", "/etc/shardjob/jobs.yaml"]
