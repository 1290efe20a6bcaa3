// Runs a code context's cells in the image's own Node.js. `guest/sessions/kernel.py` has the protocol.
//
// The inspector's REPL mode gives what a notebook needs and `vm` lacks: `await` at the top level, and declaring a name again.
"use strict";
const fs = require("fs");
const inspector = require("inspector");
const net = require("net");
const readline = require("readline");
const util = require("util");
const vm = require("vm");
const Module = require("module");
const { pathToFileURL } = require("url");

const RESULTS_BYTES = 8 * 1024 * 1024;
const TEXT_CHARACTERS = 65536;

const session = new inspector.Session();
session.connect();
let room = 0;
let interrupt = null;

function write(fd, text) {
  const bytes = Buffer.from(text);
  for (let at = 0; at < bytes.length; ) at += fs.writeSync(fd, bytes, at);
}

// Half of a surrogate pair is no JSON that the host takes.
const encoded = (value) => JSON.stringify(value, (_, it) => (typeof it === "string" ? Buffer.from(it).toString() : it));

function shortened(text) {
  const half = TEXT_CHARACTERS / 2;
  if (text.length <= TEXT_CHARACTERS) return text;
  return `${text.slice(0, half)}\n[hutch: ${text.length - 2 * half} characters left out]\n${text.slice(-half)}`;
}

// `display(value)` shows a value, and `display(content, type)` shows content of a MIME type, such as a PNG's bytes.
function display(value, type) {
  show(formsOf(value, type));
}

function formsOf(value, type) {
  const data = type
    ? { [type]: value instanceof Uint8Array ? Buffer.from(value).toString("base64") : value }
    : { "text/plain": shortened(util.inspect(value)) };
  if (!type && value && [Object.prototype, Array.prototype].includes(Object.getPrototypeOf(value))) {
    try {
      if (JSON.stringify(value).length <= 1024 * 1024) data["application/json"] = value;
    } catch {
      // It has a cycle or a BigInt.
    }
  }
  return data;
}

function show(data) {
  const line = `${encoded({ result: data })}\n`;
  const size = Buffer.byteLength(line);
  if (size > room) return console.error(`[hutch: a result of ${size} bytes was left out: a cell's are limited to 8 MiB]`);
  room -= size;
  write(5, line);
}

function fail(error) {
  const known = util.types.isNativeError(error);
  const trace = known ? String(error.stack).replace(/\n +at .*(node_kernel\.cjs|node:inspector)[^]*/, "") : util.inspect(error);
  const value = known ? String(error.message) : util.inspect(error);
  write(5, `${encoded({ error: { name: known ? String(error.name) : "Error", value: shortened(value), traceback: shortened(trace) } })}\n`);
}

// The value itself, from the inspector's description of it.
function valueOf(remote) {
  if (!remote.objectId) return remote.unserializableValue ? (0, eval)(remote.unserializableValue) : remote.value;
  const functionDeclaration = "function () { 'use strict'; globalThis[Symbol.for('hutch')] = this; }";
  session.post("Runtime.callFunctionOn", { objectId: remote.objectId, functionDeclaration });
  session.post("Runtime.releaseObjectGroup", { objectGroup: "cell" });
  return globalThis[Symbol.for("hutch")];
}

function parses(code) {
  try {
    new vm.Script(`(async () => {${code}\n})`);
    return true;
  } catch {
    return false;
  }
}

// The inspector cannot import, so imports become calls of our own function.
function withoutImports(code) {
  if (!/\bimport\b/.test(code)) return code;
  if (!parses(code)) {
    code = code.replace(/^[ \t]*import\s+([\w$*{][^;'"]*?)\s*from\s*(['"][^'"\n]+['"])/gm, (_, names, from) => {
      const [, first, all, listed] = names.match(/^([\w$]+)?\s*,?\s*(?:\*\s*as\s+([\w$]+)|\{([^]*)\})?$/) || [];
      const parts = [first && `default: ${first}`, listed && listed.replace(/\s+as\s+/g, ": "), all && `...${all}`];
      return `const { ${parts.filter(Boolean).join(", ")} } = await import(${from})`;
    });
  }
  // In a string or a comment, a stray `@` does no harm. Those stay as they are.
  return code.replace(/(?<![.\w$])import(?=\s*\()/g, (word, at) =>
    parses(`${code.slice(0, at)}@${code.slice(at)}`) ? word : "globalThis[Symbol.for('import')]",
  );
}

// By the `typescript` package of the folder or the machine, or else by Node.js itself, from 22.13. Types are not checked.
function withoutTypes(code) {
  const paths = [process.cwd(), `${process.env.HOME}/.local/lib`, `${process.execPath}/../../lib`, "/usr/local/lib"];
  let compiler;
  try {
    compiler = require(require.resolve("typescript", { paths }));
  } catch {}
  if (compiler && compiler.transpileModule) {
    const compilerOptions = { target: "es2022", module: "esnext", verbatimModuleSyntax: true };
    const { outputText, diagnostics } = compiler.transpileModule(code, { compilerOptions, reportDiagnostics: true });
    if (diagnostics.length) throw new SyntaxError(compiler.flattenDiagnosticMessageText(diagnostics[0].messageText, "\n"));
    return outputText.replace(/^export \{\};$/m, "");
  }
  if (Module.stripTypeScriptTypes) return Module.stripTypeScriptTypes(code);
  throw new Error("TypeScript needs Node.js 22.13, or `npm install -g typescript@5`.");
}

function importHere(name) {
  const file = `${process.cwd()}/cell.cjs`;
  const here = new Module(file);
  here._compile("module.exports = (name) => import(name)", file);
  return here.exports(name);
}

function evaluate(code) {
  return new Promise((resolve, reject) => {
    interrupt = () => reject(Object.assign(new Error("The cell was interrupted."), { name: "Interrupted" }));
    const giveUp = interrupt;
    const asked = { expression: withoutImports(code), replMode: true, awaitPromise: true, objectGroup: "cell" };
    globalThis[Symbol.for("hutch")] = () =>
      session.post("Runtime.evaluate", asked, (error, reply) => {
        if (error) giveUp();
        else if (reply.exceptionDetails) reject(valueOf(reply.exceptionDetails.exception || reply.result));
        else resolve([valueOf(reply.result)]);
      });
    try {
      vm.runInThisContext("globalThis[Symbol.for('hutch')]()", { breakOnSigint: true }); // So a busy loop can be left.
    } catch {
      giveUp();
    }
  });
}

async function run(cell) {
  Object.assign(process.env, cell.env);
  const before = Object.keys(cell.ownEnv).map((name) => [name, process.env[name]]);
  Object.assign(process.env, cell.ownEnv);
  let code = 0;
  room = RESULTS_BYTES;
  write(4, "begun\n");
  try {
    if (cell.cwd) process.chdir(cell.cwd);
    const [value] = await evaluate(process.argv[2] === "typescript" ? withoutTypes(cell.code) : cell.code);
    // In a sandbox of E2B's protocol, a result says whether it is the cell's value.
    if (value !== undefined) show({ ...formsOf(value), ...(process.env.E2B_SANDBOX === "true" && { "e2b/main": true }) });
  } catch (error) {
    code = 1;
    fail(error);
  }
  interrupt = null;
  for (const [name, value] of before) value === undefined ? delete process.env[name] : (process.env[name] = value);
  write(4, `${code}\n`);
}

globalThis.display = display;
globalThis[Symbol.for("import")] = importHere;
globalThis.require = (name) => Module.createRequire(pathToFileURL(`${process.cwd()}/`))(name);
for (const stream of [process.stdout, process.stderr]) stream._handle.setBlocking(true);
process.on("SIGINT", () => interrupt && interrupt());
for (const event of ["uncaughtException", "unhandledRejection"]) process.on(event, (error) => console.error(error));
readline.createInterface({ input: new net.Socket({ fd: 3, writable: false }) }).on("line", (line) => run(JSON.parse(line)));
