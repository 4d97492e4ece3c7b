"""What Accelerate's collectives raise and warn with."""


class DistributedOperationException(ValueError):
    """The processes' tensors do not fit together. Every process raises it."""


class CannotPadNestedTensorWarning(UserWarning):
    """`pad_across_processes` has left a nested tensor as it is."""
