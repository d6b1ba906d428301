"""What `torch.compile` needs beyond lowering."""
