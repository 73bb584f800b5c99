"""The parts of a decoder. Each kind of mixer or feed-forward part is one file, with its spec and its module."""
