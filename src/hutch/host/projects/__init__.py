"""Projects: their records, the networks between their services, and their published ports."""
