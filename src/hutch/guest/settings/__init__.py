"""What some settings of a boot ask for. Each module is loaded only by a guest that has its setting."""
