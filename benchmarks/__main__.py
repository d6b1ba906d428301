"""`python -m benchmarks [GROUP ...]`, or `python -m benchmarks sweep --seed N`."""

import os
import sys

# Importing a library may ask whether there is a GPU. Asked through CUDA, that would forbid forks.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

if sys.argv[1:2] == ["sweep"]:
    from benchmarks.sweep.command import main

    sys.exit(main(sys.argv[2:]))
else:
    from benchmarks.groups import main

    sys.exit(main())
