import sys

from onnx_poolgrad.cli import main

sys.exit(main())
