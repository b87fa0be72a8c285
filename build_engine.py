"""Compile a model into an FP16 TensorRT engine: the same as `crowncount build-engine`."""

import sys

from crowncount.cli import main

if __name__ == "__main__":
    main(["build-engine", *sys.argv[1:]])
