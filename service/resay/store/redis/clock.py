"""Redis's own clock, for scripts. Every worker then goes by the same one."""

# Sets `now`, in milliseconds with a fraction.
NOW = """
local clock = redis.call('TIME')
local now = clock[1] * 1000 + clock[2] / 1000
"""
