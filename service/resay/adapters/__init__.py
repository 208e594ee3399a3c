"""Adapters for frameworks: a checkpointer for LangGraph, and chat requests from LlamaIndex."""
