"""The ledger: every record of a home, in one SQLite database."""

from hutch.host.ledger.database import FORMAT_VERSION, Ledger, Statement, execute

__all__ = ["FORMAT_VERSION", "Ledger", "Statement", "execute"]
