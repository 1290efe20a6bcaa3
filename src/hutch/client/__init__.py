"""The SDK. Each method is written once, as a coroutine over a Transport; `face.py` makes its blocking twin."""
