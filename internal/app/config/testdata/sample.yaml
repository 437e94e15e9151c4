# A training job.
app-name: trainer
cache-dir: /var/cache/cistern
only-dir: données/train
implicit-dirs: false
file-cache:
  max-size-mb: 2048
  cache-file-for-range-read: true
  exclude-regex: '\.tmp$'
  eviction: epoch
metadata-cache:
  ttl-secs: -1
file-system:
  file-mode: 640
  fuse-options:
    - ro
    - noatime
gcs-retries:
  multiplier: 1.5
  read-stall:
    min-req-timeout: 2s
logging:
  severity: warning
