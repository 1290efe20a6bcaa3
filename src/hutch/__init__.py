"""Hutch: a durable Linux computer for an AI agent."""
