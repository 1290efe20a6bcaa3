// The JavaScript SDK and its interpreter.
const assert = require("assert/strict");
const { Sandbox } = require("@e2b/code-interpreter");
const { Template } = require("e2b");

assert(process.env.E2B_API_URL.startsWith("http://127.0.0.1:"));

async function main() {
  const sandbox = await Sandbox.create({ metadata: { tour: "js" }, envs: { A: "b" } });
  assert.equal((await sandbox.commands.run("echo $A $PWD")).stdout, "b /home/user\n");
  await assert.rejects(sandbox.commands.run("exit 3"), { exitCode: 3 });
  const listed = await Sandbox.list({ query: { metadata: { tour: "js" } } }).nextItems();
  assert.deepEqual(listed.map((each) => each.sandboxId), [sandbox.sandboxId]);

  await sandbox.files.makeDir("d");
  const seen = new Promise((resolve) => (globalThis.watching = sandbox.files.watchDir("d", resolve)));
  const watch = await globalThis.watching;
  await sandbox.files.write([{ path: "d/é 1", data: "text" }, { path: "/tmp/two", data: "2" }]);
  assert.equal((await seen).name, "é 1");
  await watch.stop();
  assert.equal(await (await fetch(await sandbox.downloadUrl("d/é 1"))).text(), "text");

  let shown = "";
  const terminal = await sandbox.pty.create({ cols: 80, rows: 24, onData: (data) => (shown += Buffer.from(data)) });
  await sandbox.pty.sendInput(terminal.pid, Buffer.from("echo $((6 * 7)); exit\n"));
  await terminal.wait();
  assert.match(shown, /42/);

  const context = await sandbox.createCodeContext({ language: "javascript" });
  await sandbox.runCode("const x = 6", { context });
  await sandbox.pause();
  const again = await Sandbox.connect(sandbox.sandboxId);
  assert.equal((await again.runCode("x * 7", { context })).text, "42");
  assert.equal((await again.runCode("1 / 0")).error.name, "ZeroDivisionError");
  await sandbox.kill();
  assert.equal(await sandbox.isRunning(), false);

  require("fs").writeFileSync("copied", "from the context");
  await Template.build(Template({ fileContextPath: "." }).fromImage("pocket").copy("copied", "/opt/"), "toured");
  const built = await Sandbox.create("toured");
  assert.equal(await built.files.read("/opt/copied"), "from the context");
  await built.kill();
  console.log("done");
}

main();
