"""The schedules that turn a loop nest into a CUDA kernel. Needs no GPU."""
