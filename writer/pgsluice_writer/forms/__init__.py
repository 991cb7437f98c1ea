"""The three statement forms. No I/O.

The reference form runs each write as its own statement, so it is right by construction, and only it may
declare a write failed. A fast form is used only where its success means the same result. When it fails,
nothing is concluded.
"""
