strategy:
  kind: ddp
