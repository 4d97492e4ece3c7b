strategy:
  kind: fsdp
  sync_each_batch: true
