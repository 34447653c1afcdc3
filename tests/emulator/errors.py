"""What the emulator reports."""


class EmulatorError(Exception):
    pass


class Unsupported(EmulatorError):
    """An instruction or mode that the emulator does not know."""


class Fault(EmulatorError):
    """The kernel did something that the PTX manual forbids."""


class Deadlock(EmulatorError):
    """No warp can run, and no asynchronous work is left."""
