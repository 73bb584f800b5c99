def unsupported_reason(size, capability):
    return f"takes even sizes, not {size}" if size % 2 else None


def double(values):
    return values + values
