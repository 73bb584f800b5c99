"""The device side: buckets, request state, the compiled programs and their memory."""
