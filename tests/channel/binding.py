"""A binding for tests that make a channel by hand."""

BINDING = {
    "environment/ref": "computer:é",
    "source/generation-ref": "generation:1",
    "plan/digest": "sha256:" + "a" * 64,
    "image/manifest-digest": "sha256:" + "b" * 64,
    "guest/cid": 3,
    "boot/nonce": "n" * 32,
}
