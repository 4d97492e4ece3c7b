"""Carry tensors between ranks: through torch.distributed, or through shared memory."""
