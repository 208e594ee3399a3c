"""A table in and a table out, for `resay map` and `map_table`.

`question.py` makes a request of a row, and `answers.py` cells of a result. `job.py` runs them as a
batch job. `reading.py` and `writing.py` are for files, and `frames.py` for data frames.
"""
