"""The console's main path on an image that has only busybox, and on a VM."""

import pytest
from builds.contexts import add_base
from console.pages import button, confirm, entry, link, submit, tab, visit
from playwright.sync_api import expect
from vm import cached


def create_on_an_image(page, host, name):
    add_base(host)
    visit(page, host, "-/images?q=base")
    base = page.get_by_role("row").filter(has=button(page, "Delete base"))
    button(base, "New Computer").click()
    page.get_by_role("dialog").get_by_label("Name").fill(name)
    return "echo $FROM_BASE", "yes"


def create_on_a_vm(page, host, name):
    cached.install(host)
    visit(page, host)
    button(page.get_by_role("main"), "New Computer").click()
    page.get_by_role("dialog").get_by_label("Name").first.fill(name)
    page.get_by_text("More", exact=True).click()
    page.get_by_label("Backends").fill(cached.BACKEND)
    return "cat /sys/block/vda/ro", "0"


@pytest.mark.parametrize("fill_in", [create_on_an_image, create_on_a_vm])
def test_a_computer_is_made_run_browsed_typed_to_and_restored(page, host, fill_in):
    proof, answer = fill_in(page, host, "elsewhere")
    confirm(page, "Create")
    computer = host.client.get("elsewhere")
    try:
        computer.wake()  # A VM may take longer to boot than the page is waited for.
        submit(page, "Command", f"{proof} | tee proof.txt")
        expect(entry(page, proof).get_by_label("Output")).to_have_text(answer)
        tab(page, "Files")
        link(page, "proof.txt").click()
        expect(page.locator(".viewer-body")).to_contain_text(answer)
        tab(page, "Snapshots")
        button(page, "Take a snapshot").click()
        expect(button(page, "Restore")).to_be_visible()

        tab(page, "Terminal")
        button(page, "Open a terminal").click()
        expect(screen := page.locator(".xterm.focus .xterm-rows")).to_contain_text("/workspace")
        page.keyboard.type("rm proof.txt && echo $((6 * 7))gone\n")
        expect(screen).to_contain_text("42gone")
        tab(page, "Snapshots")
        button(page, "Restore").click()
        confirm(page, "Restore")
        assert computer.files.read("proof.txt").content == f"{answer}\n"
    finally:
        computer.delete()
