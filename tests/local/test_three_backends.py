"""One workspace in a container, a VM and an attached folder."""

from hosts import run
from local.attached import Attached
from vm import cached

MAKEFILE = "product: source\n\t(tr a-z A-Z < source; cat /proc/sys/kernel/random/boot_id) > product\n"


def test_a_file_is_edited_by_the_api_built_in_the_vm_read_in_the_container_and_changed_locally(host):
    cached.install(host)
    with host.client.computer(backends=["container", cached.BACKEND]) as computer, Attached(host, computer) as attached:

        def in_vm(command):
            return run(computer, command, backend=cached.BACKEND)

        computer.files.write("Makefile", MAKEFILE)
        computer.files.write("source", "hello world\n")
        computer.files.edit("source", "world", "hutch")
        in_vm("make")
        built, vm_kernel, own_kernel = run(computer, "cat product /proc/sys/kernel/random/boot_id").splitlines()
        assert built == "HELLO HUTCH" and vm_kernel != own_kernel

        attached.run("sed -i '2s/.*/local/' product; chmod +x product; ln -s product link; rm source")
        assert computer.files.read("link").content == "HELLO HUTCH\nlocal\n"
        assert [backend.state for backend in computer.backends.list().backends] == ["awake"] * 3
        computer.sleep()
        assert in_vm("ls; test -x product && cat link") == "Makefile\nlink\nproduct\nHELLO HUTCH\nlocal\n"
