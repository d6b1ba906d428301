"""What each launch reads and writes, and so which must wait for which."""
