"""Files of models on the Hugging Face Hub, or in a bucket."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from llm.buckets import local_copy, local_file
from llm.cluster import hosts
from llm.errors import UserError
from llm.files import is_remote, location


def fetch(source: str | os.PathLike[str], patterns: Sequence[str]) -> Path:
    """`source` if it is a local path, or else a folder with the matching files of a remote one."""
    if is_remote(path := location(source)):
        return local_file(path) if path.is_file() else local_copy(path, patterns)
    named = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source)
    if not named or path.exists():
        return path
    import huggingface_hub  # slow to import

    try:
        with hosts.watched("downloading", math.inf):  # the client has time limits of its own
            found = huggingface_hub.snapshot_download(str(source), allow_patterns=list(patterns))
        return Path(found)
    except Exception as error:  # the HTTP client's errors share no base with the Hub's
        reason = f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"
        raise UserError(
            f"{source} is no local path, and the Hugging Face Hub did not give it ({reason}); "
            "check the name, and run `hf auth login` for a gated model"
        ) from None
