def unsupported_reason(shape):
    return f"takes even sizes, not {shape.size}" if shape.size % 2 else None


def double(values):
    return values + values
