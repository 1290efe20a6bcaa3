"""The Files tab."""

import base64
import tarfile

from console.pages import PIXEL, button, confirm, held_back, link, tab, visit
from hosts import run
from playwright.sync_api import expect

DROP = """(node, names) => {
  const dataTransfer = new DataTransfer();
  for (const name of names) dataTransfer.items.add(new File([name], name));
  node.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
}"""


def choose(page, label, files):
    with page.expect_file_chooser() as chooser:
        button(page, label).click()
    chooser.value.set_files(files)


def test_each_kind_of_file_is_shown_in_true_words_and_the_address_holds_it(page, host, computer):
    run(computer, "seq 200000 > long; head -c 9 /dev/zero > zeros; mkfifo pipe; truncate -s 65M huge.png")
    computer.files.write_bytes("dot.png", base64.b64decode(PIXEL))
    computer.files.write_bytes("wide", "café noir".encode("utf-16"))
    computer.files.write_bytes("old", "café crème".encode("latin-1"))
    computer.files.write("a.py", "\ufeffdef f():\r\n    return '<b>'\r\n")
    visit(page, host, f"{computer.name}/files")
    for file, seen in {
        "long": "This is the first 1 MiB", "zeros": "This is not text", "pipe": "Could not read", "wide": "café noir",
        "huge.png": "This picture is too large", "old": "café crème",
    }.items():  # fmt: skip
        link(page.locator(".listing"), file).last.click()
        expect(page.locator(".viewer")).to_contain_text(seen)
    link(page, "dot.png").click()
    expect(page.get_by_role("img", name="dot.png")).to_have_js_property("naturalWidth", 1)

    link(page, "a.py").click()
    page.reload()
    content = page.get_by_label("Content")
    expect(content.locator(".line")).to_have_text(["def f():", "return '<b>'"])
    expect(content.locator(".hljs-keyword")).to_have_text(["def", "return"])
    computer.files.write("a.py", "changed")
    button(page, "Refresh").click()
    expect(content).to_have_text("changed")

    computer.sleep()
    page.evaluate("location.hash += '&q='")  # As a click on a file does, whether or not the page knows by now.
    expect(page.get_by_text("Wake it to browse them.")).to_be_visible()
    assert computer.info().state == "asleep"
    button(page, "Wake and browse").click()
    expect(content).to_have_text("changed")


def test_a_large_folder_is_whole_sorted_and_filtered_and_a_deep_one_is_in_sight(page, host, computer):
    deep = "/".join(["a-folder-with-a-long-name"] * 8 + ["last"])
    run(computer, f"mkdir -p {deep}; cd {deep}; seq -f file-%04g 5000 | xargs touch; mkdir zebra")
    visit(page, host, f"{computer.name}/files?path=/workspace/{deep}")
    listed = page.locator(".listing a")
    expect(page.get_by_text("5,001 items")).to_be_visible()
    expect(listed.nth(1)).to_have_text("zebra")
    listed.last.scroll_into_view_if_needed()
    expect(link(page, "file-0400")).to_be_attached()
    page.get_by_label("Filter this folder").fill("4999")
    button(page, "Refresh").click()
    expect(listed).to_contain_text(["file-4999"])
    for width in (1024, 400):
        page.set_viewport_size({"width": width, "height": 1000})
        for control in (
            link(page.get_by_role("main"), "last"),
            button(page, "Upload a folder"),
            button(page, "Download folder"),
        ):
            expect(control).to_be_in_viewport(ratio=0.99)


def test_folders_go_up_and_come_down_and_a_replacement_is_named(page, host, computer, folder):
    name = "résumé #1 & 100%+.txt"
    (folder / "a b" / "sub").mkdir(parents=True)
    (folder / "a b" / "sub" / name).write_bytes(content := b"caf\xe9\r\n")
    run(computer, "echo old > target; ln -s target pointer; ln -s 'a b/sub' shortcut")
    visit(page, host, f"{computer.name}/files")
    choose(page, "Upload a folder", folder / "a b")
    link(page, "a b").click()
    expect(link(page.locator(".listing"), "sub")).to_be_visible()
    with page.expect_download() as download:
        button(page, "Download folder").click()
    with tarfile.open(download.value.path()) as archive:
        assert archive.extractfile(f"a b/sub/{name}").read() == content
    button(page, "Dismiss the uploads").click()

    page.go_back()
    expect(link(page, "pointer")).to_be_visible()
    choose(page, "Upload", {"name": "pointer", "mimeType": "text/plain", "buffer": b"new"})
    expect(page.get_by_role("dialog")).to_contain_text("pointer is a link, so its target target is what is replaced")
    assert computer.files.read("target").content == "old\n"
    confirm(page, "Replace")
    expect(page.get_by_label("Uploads", exact=True)).to_contain_text("Uploaded 1 of 1 item")
    assert computer.files.read("target").content == "new"
    expect(link(page, "target")).to_contain_text("3 B")  # The rows have been made anew.

    link(page, "shortcut").click()
    link(page, name).click()
    with page.expect_download() as download:
        button(page, "Download").click()
    assert (download.value.suggested_filename, download.value.path().read_bytes()) == (name, content)
    assert download.value.url.startswith(f"{host.url}/v1/tickets/")  # Not a blob, which the page would have to hold.


def test_uploads_queue_and_each_has_its_result(page, host, computer):
    run(computer, "mkdir taken")
    visit(page, host, f"{computer.name}/files")
    tray = page.get_by_label("Uploads", exact=True)
    with held_back(page, "**/files.upload?*") as held:
        page.locator(".files").evaluate(DROP, ["first", "taken", "third"])
    page.locator(".files").evaluate(DROP, ["meanwhile"])
    expect(tray).to_contain_text("Uploading: 0 of 4 items")
    tab(page, "Processes")
    held[0].continue_()
    expect(tray).to_contain_text("Uploaded 3 of 4 items, and 1 failed")
    expect(tray.get_by_role("listitem").first).to_contain_text("folder")
    run(computer, "rmdir taken")
    button(tray, "Try again").click()
    expect(tray).to_contain_text("Uploaded 1 of 1 item")
    assert run(computer, "cat *") == "firstmeanwhiletakenthird"
    page.get_by_role("main").evaluate(DROP, ["astray"])
    expect(page.locator("#toasts")).to_contain_text("Nothing was uploaded")


def test_uploads_end_with_a_sign_out(page, host, computer):
    computer.wake()
    visit(page, host, f"{computer.name}/files")
    with held_back(page, "**/files.upload?*"):
        page.locator(".files").evaluate(DROP, ["first", "second"])
    with page.expect_event("requestfailed", lambda request: "files.upload" in request.url):
        button(page, "Sign out").click()
    expect(page.get_by_label("Uploads", exact=True)).to_have_count(0)
    visit(page, host, f"{computer.name}/files")
    page.locator(".files").evaluate(DROP, ["third"])
    expect(page.get_by_label("Uploads", exact=True)).to_contain_text("Uploaded 1 of 1 item")
    assert run(computer, "ls") == "third\n"
