class Hazard(Exception):
    """On a GPU, the kernel could hang, fault or give a wrong result."""


class Unsupported(Exception):
    """The emulator doesn't know this code, and so can't vouch for it."""


def require(condition, hazard):
    if not condition:
        raise Hazard(hazard)
