"""The host: Computers, the ledger, and every rule of the contract."""
