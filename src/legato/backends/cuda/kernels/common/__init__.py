"""What templates share: tiles in shared memory, their GEMMs by FMA, mma or wgmma, and epilogues."""
