"""The `vm-<name>` backend: a QEMU microvm with its own kernel, no network device and no mount of this machine."""
