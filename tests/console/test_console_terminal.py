"""The terminal tab, beside an agent and under a flood."""

from console.pages import open_terminal, visit
from hosts import eventually
from playwright.sync_api import expect


def test_ctrl_c_stops_a_flood(page, host, computer):
    sockets = []
    page.on("websocket", lambda socket: sockets.append(socket.url))
    visit(page, host, f"{computer.name}/terminal")
    screen = open_terminal(page)
    page.keyboard.type("(yes $(seq 30) | head -c 6000000; echo > flooded; yes)\n")
    eventually(lambda: page.evaluate("1") and computer.files.list("/workspace").entries, 90)
    page.keyboard.press("Control+c")
    page.keyboard.type("echo ended-$((6 * 7))\n")
    expect(screen).to_contain_text("ended-42")
    assert len(sockets) == 1


def test_a_reload_comes_back_to_one_s_own_shell_with_the_keys(page, host, computer):
    def columns():
        return [terminal.columns for terminal in computer.terminals.list().terminals]

    visit(page, host, f"{computer.name}/terminal")
    screen = open_terminal(page)
    # It enters the alternate screen, and draws so much there that the host no longer has that start.
    drawing = r"printf '\033[?1049h'; yes $'\033[Hleftover' | head -c 1300000; printf '\nfull'; read"
    page.keyboard.type(rf"mine=own; {drawing}; printf '\033[?1049l'" + "\n")
    expect(screen).to_contain_text("leftoverfull")
    theirs = computer.terminals.open(columns=61)
    wide = columns()[0]

    page.goto(f"{host.url}/#/{computer.name}/terminal")
    page.reload()
    expect(page.get_by_role("navigation", name="Computers")).to_be_visible()
    page.keyboard.type("n")  # Whether or not the terminal is there yet, it is no shortcut.
    expect(screen).to_contain_text("leftover")
    page.keyboard.type("\nuname; echo $mine\n")
    expect(screen).to_contain_text("Linuxown")
    expect(screen).not_to_contain_text("leftover")

    with computer.terminals.attach(computer.terminals.list().terminals[0].id) as second:
        second.resize(40, 10)
        eventually(lambda: columns()[0] == 40)
    eventually(lambda: columns()[0] == wide)

    page.get_by_role("button", name=f"Shell {theirs.id[-4:]}").click()
    expect(screen).not_to_contain_text("Linux")
    expect(screen).to_contain_text("/workspace$")
    page.reload()
    expect(screen).to_contain_text("/workspace$")
    assert columns() == [wide, 61]
