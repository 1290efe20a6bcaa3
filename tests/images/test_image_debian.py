"""A real distribution, as root, as an ordinary user, and as one with subordinate ids."""

from hosts import run
from images import samples
from snapshots.trees import is_reclaimed

# A package like a daemon's: it has a file of another group, and makes a user to own its folder.
_REPOSITORY = r"""
set -e; mkdir -p /srv/repository /tmp/p/DEBIAN /tmp/p/usr/bin; cd /tmp/p
printf 'Package: tool\nVersion: 1\nArchitecture: all\nMaintainer: a <a@example.com>\nDescription: a\n' > DEBIAN/control
printf '#!/bin/sh -e\nuseradd -r tool\ninstall -d -m 700 -o tool /var/lib/tool\n' > DEBIAN/postinst
printf '#!/bin/sh\necho works\n' > usr/bin/tool; chmod 755 DEBIAN/postinst usr/bin/tool
dpkg-deb --root-owner-group -b . /srv/repository/tool.deb; cd /srv/repository
{ cat /tmp/p/DEBIAN/control; echo "Filename: tool.deb"; echo "Size: $(stat -c %s tool.deb)"
  echo "SHA256: $(sha256sum tool.deb | cut -c-64)"; } > Packages
rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] copy:/srv/repository ./' > /etc/apt/sources.list
"""
_OWNERS = "stat -c %U:%G /var/lib/tool /etc/shadow /home/ada/own"


def test_packages_are_installed_and_last(any_host, folder):
    client = any_host.client
    client.images.import_(samples.debian(), name="debian")
    with client.computer(image="debian") as computer:
        run(computer, _REPOSITORY)
        assert "Setting up tool" in run(computer, "apt-get update && apt-get install -y tool && useradd -m ada")
        run(computer, "su ada -c 'umask 77; id -un > ~/own'")
        computer.sleep()
        expected = "works\nada\ntool:root\nroot:shadow\nada:ada\n"
        assert run(computer, f"tool; cat /home/ada/own; {_OWNERS}") == expected
        computer.files.edit("/home/ada/own", "\n", " \n")
        computer.files.edit("/home/ada/own", " \n", "\n")
        computer.files.move("/etc/default", "/etc/moved")  # A folder of the image, which an overlay does not rename.
        if any_host.has_users:  # Root ends another user's processes, and that user cannot write where root has.
            timed_out = computer.bash("su ada -c 'touch /etc/mine; sleep 600'", timeout_ms=1500).output
            assert timed_out.status == "cancelled"
            assert run(computer, "cat /proc/[0-9]*/comm | grep -c sleep; ls /etc/mine 2> /dev/null; true") == "0\n"
        snapshot = computer.snapshots.create()
    digest = client.snapshots.export(snapshot, folder / "saved")
    with client.computer(snapshot=snapshot.id) as keeps_the_image:
        client.snapshots.delete(snapshot)
        client.images.delete("debian")
        with client.computer(snapshot=client.snapshots.import_(folder / "saved").id) as fork:
            for each in (fork, keeps_the_image):
                assert run(each, f"tool; cat /home/ada/own; {_OWNERS}") == expected
    client.snapshots.delete(digest)
    assert is_reclaimed(any_host)
    assert not (any_host.home / "store/images" / snapshot.image[7:]).exists()
