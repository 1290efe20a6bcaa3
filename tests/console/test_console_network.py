"""A Computer's Network tab. The names that it is refused are never looked up, and none is asked for once allowed."""

from console.pages import button, confirm, polled, visit
from hosts import run
from network.website import get, serving
from playwright.sync_api import expect


def part(page, name):
    return page.get_by_role("region", name=name, exact=True)


def test_a_refused_host_is_allowed_with_a_click_and_the_hosts_own_machine_with_two(page, host, client):
    with serving({"/": b"hello"}) as site, client.computer(network={"allow": ["gone.example.com"]}) as computer:
        fetch, local = get(f"http://host.hutch.internal:{site.server_port}/"), f"localhost:{site.server_port}"
        assert " 403 " in run(computer, f"{fetch}; {get('http://wanted.example.com/')}")
        visit(page, host, f"{computer.name}/network")
        allow = button(page, "Allow wanted.example.com")
        allow.hover()
        run(computer, get("http://newer.example.com/"))
        computer.network.allow("theirs.example.com")
        expect(page.get_by_text("It holds still while you point at it")).to_be_visible()
        page.mouse.down()
        page.mouse.up()
        expect(page.get_by_role("row", name="wanted.example.com").get_by_text("allowed now")).to_be_focused()
        assert computer.network.get().allow == ["gone.example.com", "theirs.example.com", "wanted.example.com"]

        page.keyboard.press("ArrowDown")
        page.keyboard.press("Enter")
        expect(page.get_by_role("dialog")).to_contain_text(f"reach {local}?")
        assert local not in computer.network.get().allow
        confirm(page, "Allow")
        assert run(computer, fetch).endswith("hello")
        page.get_by_label("Narrow the connections").fill("internal")
        page.reload()
        log = part(page, "Recent connections").locator("tbody tr")
        expect(log).to_contain_text(["B in", "refused"])
        expect(log).to_have_count(2)

        button(page, "Remove gone.example.com").click()
        confirm(page, "Remove")
        box = page.get_by_label("Hosts to allow")
        box.fill("https://example.com/path")
        box.press("Enter")
        expect(page.locator("#toasts")).to_contain_text("with no scheme or path")
        expect(box).to_have_value("https://example.com/path")
        box.fill("one.example.com\ntwo.example.com")
        box.press("Enter")
        entries = ["theirs.example.com", "wanted.example.com", local, "one.example.com", "two.example.com"]
        expect(part(page, "Allow list").get_by_role("listitem")).to_have_text(entries)

        computer.sleep()
        visit(page, host, f"{computer.name}/network", client.tokens.create("net", computers=[computer.name]).token)
        polled(page, "network.log")
        expect(part(page, "Refused")).to_contain_text("newer.example.com")
        expect(part(page, "Network").get_by_role("button")).to_have_count(0)
        assert computer.info().state == "asleep"
        client.tokens.revoke("net")
