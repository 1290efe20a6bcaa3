"""The host's pages: images and builds, all snapshots, volumes, secrets and projects."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from builds.contexts import add_base, inside
from compose.projects import box, import_image, server, up
from console.pages import (
    button,
    confirm,
    entry,
    intercept,
    link,
    lose_the_reply,
    polled,
    submit,
    toasted,
    until_exists,
    visit,
)
from hosts import Host, eventually, run
from images import samples
from playwright.sync_api import expect


@pytest.fixture(scope="module")
def host():
    """Its lists hold only what these tests put there."""
    with Host() as running:
        add_base(running)
        yield running


def row(page, text):
    return page.get_by_role("row").filter(has=page.get_by_role("rowheader", name=text))


def go(page, name):
    link(page.get_by_role("navigation", name="Computers"), name).click()


def assert_fits(page):
    """At the width that leaves the least room beside the sidebar, no button is scrolled out of sight."""
    size = page.viewport_size
    page.set_viewport_size({"width": 740, "height": 800})
    assert page.locator(".card.scrolls").evaluate("(card) => card.scrollWidth - card.clientWidth") == 0
    page.set_viewport_size(size)


def build(page, text):
    page.get_by_label("Dockerfile").fill(text)
    page.get_by_label("Hosts that RUN may reach").fill("")
    confirm(page, "Build")


def test_a_build_is_shown_mended_and_outlasts_a_change_of_page(page, host, client):
    visit(page, host, "-/images")
    button(page, "Build").click()
    page.get_by_role("dialog").get_by_label("Name").first.fill("tool:1")
    page.get_by_label("Dockerfile").fill("FROM base\nMAKE it")
    button(page.get_by_role("dialog"), "Build").click()
    expect(page.get_by_role("dialog")).to_contain_text("Line 2")
    build(page, text := "FROM base\nRUN echo $((6 * 7)) | tee /made\nRUN exit 3")
    expect(entry(page, "failed").get_by_label("Progress")).to_contain_text(re.compile(r"\b42\b.*exit 3", re.S))
    button(page, "Edit and try again").click()
    expect(page.get_by_label("Dockerfile")).to_have_value(text)
    build(page, text.replace("exit 3", "echo $((7 * 7)); sleep 999"))
    expect(entry(page, "running").get_by_label("Progress")).to_contain_text(re.compile(r"\(cached\).*49", re.S))
    go(page, "Volumes")
    page.go_back()
    button(entry(page, "running"), "Cancel").click()
    expect(entry(page, "cancelled")).to_be_visible()

    page.reload()
    button(page, "Build").click()
    expect(page.get_by_label("Dockerfile")).to_have_value(re.compile("sleep 999"))
    build(page, text.replace("exit 3", "true"))
    expect(row(page, "tool:1")).to_be_visible()
    assert inside(client, client.images.get("tool:1"), "cat /made") == "42\n"
    button(page, "Prune").click()
    with toasted(page, r"Removed 0 images and [1-9]"):
        confirm(page, "Prune")


def test_another_client_s_build_is_shown_as_it_runs(page, host, client):
    visit(page, host, "-/images")
    polled(page, "images.builds")
    text = f"FROM base\nRUN echo '<b>'$((6 * 7)); cd /tmp; {until_exists('go')}"
    (pointed := button(page, "Delete base")).hover()
    place = pointed.bounding_box()
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(client.images.build, text=text, name="theirs", allow=[])
        try:
            expect(page.get_by_text("It holds still while you point at it")).to_be_visible()
            assert pointed.bounding_box() == place
            page.mouse.move(0, 0)
            expect(entry(page, "Build theirs").get_by_label("Progress")).to_contain_text("<b>42")
            expect(entry(page, "Build theirs").get_by_role("button")).to_have_count(0)
        finally:
            (step,) = eventually(lambda: list(client.computers(label="hutch.build")))
            client.get(step.name).exec("touch /tmp/go")
    expect(entry(page, "Build theirs")).to_contain_text(f"Stored as {building.result().digest}")
    expect(row(page, "theirs")).to_be_visible()
    assert_fits(page)


def test_an_image_is_pulled_and_only_the_one_that_was_shown_is_deleted(page, host, client, folder):
    digest = samples.layout(folder / "small", samples.tar(samples.entry("file")))
    with samples.registry(folder) as registry:
        name = f"{registry}/small:1"
        samples.skopeo_copy("--dest-tls-verify=false", f"oci:{folder / 'small'}", f"docker://{name}")
        visit(page, host, "-/images?q=small")
        button(page, "Pull").click()
        submit(page, "Image", name)
        expect(row(page, name)).to_contain_text(digest[7:19])
    expect(entry(page, f"Pull {name}")).to_contain_text(f"Stored as {digest}")
    expect(row(page, "base")).to_have_count(0)
    with page.expect_download() as saved:
        button(page, f"Export {name}").click()
    assert client.images.import_(saved.value.path(), name="copy").digest == digest

    button(page, f"Delete {name}").click()
    samples.layout(folder / "other", samples.tar(samples.entry("other")))
    other = client.images.import_(folder / "other", name=name)
    button(page.get_by_role("dialog"), "Delete").click()
    expect(page.get_by_role("dialog")).to_contain_text("has changed or gone, so nothing was done")
    confirm(page, "Cancel")
    expect(row(page, name)).to_contain_text(other.digest[7:19])
    button(page, f"Delete {name}").click()
    lose_the_reply(page, "images.delete")
    button(page.get_by_role("dialog"), "Delete").click()
    expect(page.get_by_role("dialog")).to_contain_text("The host does not answer")
    client.images.import_(folder / "other", name=name)
    confirm(page, "Delete")
    assert client.images.get(name).digest == other.digest


def test_a_snapshot_outlasts_its_computer_and_is_not_taken_for_its_namesakes(page, host, client):
    earlier = client.computer("dev")
    earlier.files.write("from", "earlier")
    earlier.snapshots.create(name="orphan")
    earlier.delete()
    client.computer("dev").snapshots.create(name="own")
    visit(page, host, "-/snapshots")
    expect(row(page, "orphan")).to_contain_text("an earlier dev, deleted")
    assert_fits(page)
    expect(link(row(page, "own"), "dev")).to_have_attribute("href", "#/dev/snapshots")
    button(row(page, "orphan"), "Fork").click()
    page.get_by_role("dialog").get_by_label("Name").fill("found")
    confirm(page, "Create")
    assert run(client.get("found"), "cat from") == "earlier"
    page.go_back()
    button(page, "Delete orphan").click()
    confirm(page, "Delete")
    expect(page.get_by_role("rowheader")).to_have_text([re.compile("^own")])

    many = [{"id": f"id-{n}", "name": f"n{n}", "computer": None, "createdAt": n} for n in range(10_000)]
    intercept(page, "**/snapshots.list", lambda route: route.fulfill(json={"snapshots": many, "nextAfter": None}))
    page.mouse.move(0, 0)
    expect(page.get_by_text("10,000 snapshots, 200 shown")).to_be_visible()
    page.get_by_text("Show more").click()
    page.reload()
    expect(page.locator("tbody tr")).to_have_count(400)
    page.get_by_label("Narrow the table").fill("n1234")
    expect(page.locator("tbody tr")).to_have_text([re.compile("n1234.*Imported")])


def test_volumes_and_secrets_and_what_each_token_is_offered(page, host, client):
    client.secrets.set("API_KEY", value := "made-up-value", hosts=["api.example.com"])
    client.secrets.set("UNUSED", value, hosts=[])
    visit(page, host, "-/volumes")
    for name in ("cache", "spare"):
        submit(page, "Volume name", name)
        expect(page.get_by_label("Volume name")).to_have_value("")
    client.computer("user", mounts=[{"volume": "cache", "target": "/cache"}], secrets=["KEY=API_KEY"])
    expect(link(row(page, "cache"), "user")).to_be_visible()
    expect(row(page, "cache").get_by_role("button")).to_have_count(0)
    button(page, "Delete spare").click()
    confirm(page, "Delete")
    assert [volume.name for volume in client.volumes.list()] == ["cache"]

    go(page, "Secrets")
    expect(row(page, "API_KEY")).to_contain_text(re.compile("user.*api.example.com"))
    assert value not in page.content()
    assert_fits(page)
    button(page, "Delete UNUSED").click()
    lose_the_reply(page, "secrets.delete")
    button(dialog := page.get_by_role("dialog"), "Delete").click()
    expect(dialog).to_contain_text("The host does not answer")
    client.secrets.set("UNUSED", value, hosts=["new.example.com"])
    button(dialog, "Delete").click()
    expect(dialog).to_contain_text("has changed or gone")
    confirm(page, "Cancel")
    button(page.get_by_role("row", name="new.example.com"), "Delete UNUSED").click()
    confirm(page, "Delete")
    assert [secret.name for secret in client.secrets.list()] == ["API_KEY"]

    visit(page, host, "-/secrets", client.tokens.create("unlimited", computers=None).token)
    expect(page.get_by_text("Only the host's own token can list every secret")).to_be_visible()
    expect(row(page, "API_KEY")).to_have_text("API_KEYuser")
    visit(page, host, "-/images", client.tokens.create("limited", computers=["user"]).token)
    expect(row(page, "base")).to_be_visible()
    expect(page.get_by_role("main").get_by_role("button")).to_have_count(0)
    expect(link(page, re.compile("Volumes|Secrets"))).to_have_count(0)


def test_a_projects_services_are_shown_together_and_taken_down_as_one(page, host, client):
    import_image(host)
    services = {"web": server(ports=["80"], volumes=["data:/data"]), "job": box(command="sh -c 'echo broke; exit 3'")}
    project = up(client, services, top={"volumes": {"data": None}}, name="shop")
    client.computer("shop-other")  # Its name sorts between theirs.
    visit(page, host, "?q=shop")
    expect(page.locator("tbody tr")).to_contain_text(["shop", "shop-job", "shop-web", "shop-other"])
    expect(page.locator(".sidebar .member .cut")).to_have_text(["job", "web"])
    go(page, "Project shop")
    published = next(state for state in project.ps() if state.name == "web").ports[80]
    expect(row(page, "web")).to_contain_text(re.compile(f"Running.*compose-box.*127.0.0.1:{published} → 80"))
    expect(row(page, "job")).to_contain_text("Exit 3")
    assert_fits(page)
    link(page, "Logs of shop-job").click()
    expect(page.get_by_label("Log", exact=True)).to_have_text("broke")

    visit(page, host, "-/projects", client.tokens.create("web", computers=["shop-web"]).token)
    expect(page.locator("tbody tr")).to_contain_text(["shop1 service", "webRunning"])
    expect(button(page, "Take down")).to_have_count(0)
    visit(page, host, "-/projects")
    button(page, "Take down").click()
    expect(page.get_by_role("dialog")).to_contain_text("This deletes shop-web, shop-job,")
    page.get_by_label("Delete its volumes too").check()
    confirm(page, "Take down")
    eventually(lambda: not client.compose.list())
    assert not any("data" in volume.name for volume in client.volumes.list())
