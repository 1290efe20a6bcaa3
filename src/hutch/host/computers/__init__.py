"""Computers, their plans, their guests and the links to them."""
