"""Says why a request missed, for `show`, `explain`, `diff` and a replay."""
