"""Fault injection, for people who test their clients against these servers."""
