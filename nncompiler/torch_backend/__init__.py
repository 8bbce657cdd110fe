"""PyTorch models on the device: the backend of `torch.compile`, and `train_step`."""
