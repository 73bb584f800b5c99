"""Decides what each step computes, and which pages and slots each request holds."""
