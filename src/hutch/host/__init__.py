"""The host: Computers, the ledger, and every rule of the contract. Start at `wiring.py`, which names every part."""
