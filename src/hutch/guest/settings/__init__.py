"""What some settings of a boot ask for. All but `hardware`, which most need, are loaded on first use."""
