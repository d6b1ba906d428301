"""What the backends share: the interface of a device, host storage, and the caches of kernels."""
