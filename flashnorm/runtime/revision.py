"""The overload name of every operator, which changes with the package's source.

torch.compile keeps traced graphs on disk, and finds them by the operators that the forward calls. Under a fixed name,
an upgraded flashnorm would run with the shapes and derivatives that the old one traced.
"""

import hashlib
from pathlib import Path

_SOURCES = sorted(Path(__file__).parent.parent.rglob("[!.]*.py"))  # an editor's lock file starts with a dot

OVERLOAD = "v" + hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()[:12]
