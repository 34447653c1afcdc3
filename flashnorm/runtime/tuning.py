import os


def knob(name: str, default: int) -> int:
    return int(os.environ.get("FN_" + name, default))
