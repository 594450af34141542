"""Reads `config.json` from stdin, and writes its pickled `ModelConfig` or `StartupError` to stdout."""

import json
import pickle
import sys
from contextlib import redirect_stdout

from pagetide.errors import StartupError
from pagetide.models.transformers_backend.config import create_model_config

result: object
with redirect_stdout(sys.stderr):
    try:
        result = create_model_config(json.load(sys.stdin))
    except StartupError as error:
        result = error
pickle.dump(result, sys.stdout.buffer)
