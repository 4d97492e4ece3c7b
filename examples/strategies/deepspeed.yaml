strategy:
  kind: deepspeed
  config:
    zero_optimization:
      stage: 2
