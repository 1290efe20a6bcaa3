"""Backends start, find and stop a guest, and hand back its byte stream. They know nothing of the ledger."""
