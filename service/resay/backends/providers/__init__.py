"""Providers: one HTTP try, whether to try again, and what an answer cost."""
