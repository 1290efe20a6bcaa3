"""One workspace in a container, a VM and an attached folder."""

import json
import os
import signal

from hosts import eventually, run
from local.attached import Attached
from vm import cached

MAKEFILE = "product: source\n\t(tr a-z A-Z < source; cat /proc/sys/kernel/random/boot_id) > product\n"
VM = "SELECT identity FROM guests JOIN computers ON id = computer WHERE name = ? AND backend LIKE 'vm-%'"


def test_a_file_is_edited_by_the_api_built_in_the_vm_read_in_the_container_and_changed_locally(host):
    cached.install(host)
    with host.client.computer(backends=["container", cached.BACKEND]) as computer, Attached(host, computer) as attached:

        def in_vm(command):
            return run(computer, command, backend=cached.BACKEND)

        computer.files.write("Makefile", MAKEFILE)
        computer.files.write("source", "hello world\n")
        computer.files.edit("source", "world", "hutch")
        computer.files.write("product", "stale\n")
        in_vm("sync; make -B")
        # What was pulled must be on the VM's disk too, or the crash's undoing of it would be pulled next.
        ((identity,),) = host.query(VM, computer.name)
        os.kill(int(json.loads(identity)["process"].split("/")[1]), signal.SIGKILL)
        eventually(lambda: computer.backends.list().backends[1].state == "asleep")
        in_vm("true")
        built, vm_kernel, own_kernel = run(computer, "cat product /proc/sys/kernel/random/boot_id").splitlines()
        assert built == "HELLO HUTCH" and vm_kernel != own_kernel

        attached.run("sed -i '2s/.*/local/' product; chmod +x product; ln -s product link; rm source")
        assert computer.files.read("link").content == "HELLO HUTCH\nlocal\n"
        assert [backend.state for backend in computer.backends.list().backends] == ["awake"] * 3
        computer.sleep()
        assert in_vm("ls; test -x product && cat link") == "Makefile\nlink\nproduct\nHELLO HUTCH\nlocal\n"
