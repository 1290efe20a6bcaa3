"""One small, real job for each of the programs that people use most."""

from typing import NamedTuple


class Job(NamedTuple):
    """`before` is run first, and before any snapshot. What `script` prints is compared, and ends with `last`.

    Both are bash that stops at an error. `needs` names programs in the machine's /usr. An `unpacked` package is not
    installed, since that would start its server, and its files are in `$UNPACKED`.
    """

    needs: str
    before: str
    script: str
    last: str
    unpacked: str = ""


_PACKAGE = r"""
mkdir -p tiny tiny-1.dist-info; echo 'def main(): print("installed")' > tiny/__init__.py
printf 'Metadata-Version: 2.1\nName: tiny\nVersion: 1\n' > tiny-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > tiny-1.dist-info/WHEEL
printf '[console_scripts]\ntiny = tiny:main\n' > tiny-1.dist-info/entry_points.txt
find tiny tiny-1.dist-info -type f -printf '%p,,\n' > list; mv list tiny-1.dist-info/RECORD
python3 -m zipfile -c tiny-1-py3-none-any.whl tiny tiny-1.dist-info; rm -r tiny tiny-1.dist-info
"""
_LEAK = r"""
cat > leak.c <<END
#include <stdlib.h>
int twice(int n) { return 2 * n; }
int main(void) { for (int n = 0; n < 3; n++) *(volatile char *)malloc(twice(21)) = 0; return 0; }
END
gcc -g -o leak leak.c
"""
_UNTIL = 'wait_for() { for _ in $(seq 1200); do "$@" > /dev/null 2>&1 && return; sleep 0.1; done; "$@"; }\n'
_POSTGRES = r"""
PATH=$(echo "$UNPACKED"/usr/lib/postgresql/*/bin):$PATH; export PGHOST=$PWD/db PGUSER=me PGDATABASE=postgres
server() { if ((EUID)); then "$@"; else setpriv --reuid=65534 --regid=65534 --clear-groups "$@"; fi; }
start() { server pg_ctl -s -t 120 -D db/data -l db/log -o "-h '' -k $PGHOST -F" start || { cat db/log; false; }; }
stop() { server pg_ctl -s -t 120 -D db/data stop; }
"""

JOBS = {
    "pip": Job(
        "python3 pip",
        _PACKAGE + "python3 -m venv --without-pip env; pip -q --python env/bin/python install --no-index *.whl",
        """
        pip -q --python env/bin/python install --no-index --force-reinstall *.whl
        ls env/lib/*/site-packages; env/bin/tiny
        """,
        "installed",
    ),
    "uv": Job(
        "python3",
        _PACKAGE + '"$UNPACKED"/uv venv -q env; "$UNPACKED"/uv pip install -q -p env --offline *.whl',
        """
        "$UNPACKED"/uv venv -q second; "$UNPACKED"/uv pip install -p second --offline *.whl 2> log
        grep -i warn log || :
        "$UNPACKED"/uv pip uninstall -q -p env tiny; "$UNPACKED"/uv cache clean -q; second/bin/tiny
        """,
        "installed",
        unpacked="uv",
    ),
    "npm": Job(
        "npm",
        r"""
        for n in 1 2; do
            mkdir package; printf '#!/bin/sh\necho version %s\n' $n > package/run
            echo '{"name": "small", "version": "'$n'.0.0", "bin": "run"}' > package/package.json
            tar -czf $n.tgz package; rm -r package
        done
        echo '{"scripts": {"test": "small"}}' > package.json; npm install -s --offline --no-audit ./1.tgz
        """,
        "npm install -s --offline --no-audit ./2.tgz; npm test -s --offline",
        "version 2",
    ),
    "gem": Job(
        "gem",
        """
        mkdir bin; echo 'puts "installed"' > bin/tiny
        echo 'Gem::Specification.new("tiny", "1") { _1.summary = _1.author = "x"; _1.executables = "tiny" }' > spec
        gem build --silent spec 2> /dev/null
        """,
        """
        [ -d /etc/hutch ] || export GEM_HOME=~ PATH=~/bin:$PATH  # Nothing is installed on the machine.
        gem install --local --no-document tiny-1.gem; tiny
        """,
        "installed",
    ),
    "git": Job(
        "git",
        """
        git init -q -b main .; git config user.name Ada; git config user.email ada@example.com
        mkdir -p src/deep; echo a > src/deep/a; git add .; git commit -qm one
        """,
        """
        git status -s; git mv src lib; git commit -qm two; git gc -q; git fsck --no-dangling
        git clone -q . copy; git -C copy worktree add -q ../tree HEAD~; ls tree; git log --format=%s
        """,
        "one",
    ),
    "make": Job(
        "make gcc",
        r"""
        echo 'int main(void) { return 0; }' > a.c; cp a.c b.c; printf 'all: a b\n' > Makefile
        touch -d '1 hour ago' *.c; make -s -j2
        """,
        "make; touch -d '2 hours ago' b; make -j2; ./b; echo $?",
        "0",
    ),
    "sanitizers": Job(
        "gcc",
        _LEAK + "gcc -g -fsanitize=address,undefined -o checked leak.c",
        "{ setarch -R ./checked || :; } 2>&1 | grep -o 'SUMMARY: AddressSanitizer'",
        "SUMMARY: AddressSanitizer",
    ),
    "cmake": Job(
        "cmake g++ make",
        """
        echo 'extern "C" int puts(const char *); int main() { try { throw 1; } catch (int) { puts("caught"); } }' > a.cc
        printf '%s\n' 'cmake_minimum_required(VERSION 3.10)' 'project(a CXX)' 'add_executable(a a.cc)' \
            'enable_testing()' 'add_test(a a)' > CMakeLists.txt
        cmake -B build > /dev/null; cmake --build build > /dev/null
        """,
        "cmake --build build; (cd build; ctest | grep passed); build/a",
        "caught",
    ),
    "cargo": Job(
        "cargo",
        "cargo init -q --vcs none --name tiny; cargo build -q --offline",
        """
        cargo build --offline 2>&1 | grep -c Compiling || :
        sed -i s/world/again/ src/main.rs; cargo run -q --offline
        """,
        "Hello, again!",
    ),
    "java": Job(
        "javac",
        """
        cat > A.java <<END
        public class A { public static void main(String[] words) throws Exception {
            java.nio.file.Files.move(java.nio.file.Path.of("old"), java.nio.file.Path.of("new"),
                java.nio.file.StandardCopyOption.ATOMIC_MOVE);
            System.out.println(java.security.SecureRandom.getInstanceStrong().generateSeed(4).length);
            javax.net.ssl.SSLContext.getDefault();
            System.out.println(java.security.KeyStore.getInstance(
                new java.io.File(System.getProperty("java.home"), "lib/security/cacerts"), (char[]) null).size());
            System.out.println(new ProcessBuilder("ls", "new").inheritIO().start().waitFor());
        } }\nEND
        javac -J-XX:TieredStopAtLevel=1 A.java; mkdir old; touch old/file
        """,
        "java A",
        "0",
    ),
    "maven": Job(
        "mvn",
        "echo '<project><modelVersion>4.0.0</modelVersion><groupId>a</groupId><artifactId>b</artifactId>"
        "<version>1</version></project>' > pom.xml",
        "MAVEN_OPTS=-XX:TieredStopAtLevel=1 mvn -B --offline validate 2>&1 | grep -o 'BUILD.*'",
        "BUILD SUCCESS",
    ),
    "node": Job(
        "node",
        """
        mkdir old; touch old/file; cat > a.js <<END
        const fs = require("fs"), os = require("os");
        fs.renameSync("old", "new");
        console.log(os.cpus().length > 0, Object.keys(os.networkInterfaces()).includes("lo"), !!os.userInfo().shell);
        const watcher = fs.watch("new", (_, name) => {
            watcher.close();
            const server = require("http").createServer((_, reply) => reply.end(name));
            server.listen(0, "localhost", async () => {
                console.log(await (await fetch("http://localhost:" + server.address().port)).text());
                process.exit();
            });
        });
        require("child_process").exec("echo changed > new/file");\nEND
        """,
        "node --no-warnings a.js",
        "file",
    ),
    "pytest": Job(
        "pytest-3",
        """
        cat > test_a.py <<END
import os
def test_capture(capfd, tmp_path):
    os.system(f"echo hello | tee {tmp_path}/file")
    assert capfd.readouterr().out == (tmp_path / "file").read_text()
def test_wrong():
    assert os.path.exists("mended")
END
        pytest-3 -q --basetemp tmp > /dev/null || touch mended
        """,
        "pytest-3 -q --basetemp tmp --last-failed | grep -o '[0-9] passed'",
        "1 passed",
    ),
    "multiprocessing": Job(
        "python3",
        """
        cat > a.py <<END
import multiprocessing, multiprocessing.shared_memory, zoneinfo
if __name__ == "__main__":
    print(zoneinfo.ZoneInfo("Europe/Paris"))
    memory = multiprocessing.shared_memory.SharedMemory(create=True, size=1 << 20)
    memory.unlink()
    for method in ("fork", "spawn", "forkserver"):
        with multiprocessing.get_context(method).Pool(2) as pool:
            print(pool.map(abs, [-1, -2]))
END
        """,
        "python3 a.py",
        "[1, 2]",
    ),
    "perl": Job(
        "perl",
        "mkdir old; touch old/file",
        """
        perl -MFile::Temp -MPOSIX -le 'rename "old", "new" or die $!; flock File::Temp->new, 2 or die $!;
            $id = shmget 0, 64, 0600; shmctl $id, 0, 0 or die $!; print setlocale LC_ALL, ""; fork or exit 3;
            wait; print $? >> 8'
        """,
        "3",
    ),
    "sqlite": Job(
        "sqlite3",
        "sqlite3 db 'pragma journal_mode = wal; create table t(n); insert into t values (1)'",
        """
        sqlite3 db 'begin immediate; insert into t values (2)' \
            '.shell sqlite3 db "delete from t" 2>&1 | grep -o locked' 'commit; vacuum; select sum(n) from t'
        """,
        "3",
    ),
    "redis": Job(
        "redis-cli",
        # redis-server is a link to this program, which goes by its name.
        _UNTIL
        + """
        ln -s /usr/bin/redis-check-rdb redis-server
        ./redis-server --port 0 --unixsocket socket --appendonly yes > log &
        wait_for redis-cli -s socket ping; redis-cli -s socket set key kept; kill $!; wait
        """,
        _UNTIL
        + """
        ./redis-server --port 0 --unixsocket socket --appendonly yes > log &
        wait_for redis-cli -e -s socket get key; redis-cli -s socket bgsave; wait_for test -e dump.rdb
        redis-cli -s socket get key; kill $!; wait
        """,
        "kept",
    ),
    "postgresql": Job(
        "setpriv",
        _POSTGRES
        + """
        chmod 755 .; mkdir -m 777 db; server initdb -N -U me -A trust db/data
        start; psql -c 'create table t as select generate_series(1, 1000) n'; stop
        """,
        _POSTGRES + "start; psql -Atc 'vacuum full t' -c 'select sum(n) from t'; stop",
        "500500",
        unpacked="postgresql",
    ),
    "nginx": Job(
        "curl",
        """
        chmod 755 .; mkdir html; echo served > html/index.html
        temporary=$(printf '%s_temp_path temp; ' client_body proxy fastcgi uwsgi scgi)
        echo "daemon off; pid pid; events {}
            http { access_log off; sendfile on; $temporary server { listen unix:socket; } }" > conf
        """,
        _UNTIL
        + """
        "$UNPACKED"/usr/sbin/nginx -p "$PWD" -c conf -e stderr &
        wait_for test -s pid; curl -sSm 60 --unix-socket socket http://localhost/; kill $!; wait $!
        """,
        "served",
        unpacked="nginx",
    ),
    "chromium": Job(
        "chromium-headless-shell",
        """echo '<p id=p>Text</p><script>p.innerText = p.offsetHeight ? "drawn" : "bare"</script>' > page.html""",
        """
        chromium-headless-shell --no-sandbox --disable-gpu --disable-background-networking --user-data-dir=profile \
            --host-resolver-rules='MAP * ~NOTFOUND' --dump-dom page.html 2> log | grep -o '>drawn<'
        """,
        ">drawn<",
    ),
    "gdb": Job(
        "gdb gcc",
        _LEAK,
        """
        gdb -batch -nx -iex 'set auto-load off' -ex 'break twice' -ex run -ex 'print twice' -ex 'watch n' \
            -ex 'print n' ./leak 2>&1 | grep -iE '^\\$|warning|error|watchpoint'
        """,
        "$2 = 21",
    ),
    "strace": Job(
        "strace",
        "mkdir old; touch old/file",
        """strace -f -qq -e trace=/rename -o log perl -e 'rename "old", "new"'; grep -o '= .*' log""",
        "= 0",
    ),
    "valgrind": Job(
        "valgrind gcc",
        _LEAK,
        "valgrind --read-inline-info=no ./leak 2>&1 | grep -oE 'definitely.*|WARNING.*|ERROR SUMMARY: [0-9]+'",
        "ERROR SUMMARY: 0",
    ),
    "tmux": Job(
        "tmux",
        "",
        _UNTIL
        + """
        tmux -S socket -f /dev/null new -d -x 50 -y 9 'read line; echo $line é $(stty size); read line'
        tmux -S socket send typed Enter; shown() { tmux -S socket capture-pane -p | grep é; }
        wait_for shown; shown; tmux -S socket kill-server
        """,
        "typed é 9 50",
    ),
    "vim": Job("vim", "echo old > file", "vim -Nes -u DEFAULTS -c 'syntax on | s/old/new/ | wq' file; cat file", "new"),
    "rsync": Job(
        "rsync",
        "mkdir -p a/deep; echo 1 > a/deep/one; ln a/deep/one a/two; ln -s two a/link; mkfifo a/pipe; rsync -aHX a/ b",
        "rsync -aHXi a/ b; rm a/link; rsync -aHXi --delete a/ b | grep -v '\\./'; stat -c %h b/two",
        "2",
    ),
    "tar": Job(
        "tar xz zstd",
        "mkdir a; truncate -s 10M a/holes; echo x > a/one; chmod 4751 a/one; ln a/one a/two; touch -d @1000 a/*",
        """
        tar --sort=name --owner=700123 --group=1000 -cSf - a | xz -0 -T2 | xz -d | zstd > a.tar.zst
        tar -tf a.tar.zst; mkdir b; tar -C b -xpf a.tar.zst; stat -c '%n %h %s %Y' b/a/*; du -k b/a/holes | cut -f1
        """,
        "0",
    ),
    "ssh-keygen": Job(
        "ssh-keygen ssh-agent",
        "ssh-keygen -qt ed25519 -N '' -C ada -f key; echo text > file",
        """
        ssh-agent sh -c 'ssh-add -q key; ssh-keygen -q -Y sign -f key.pub -n test file'
        ssh-keygen -Y check-novalidate -n test -s file.sig < file | cut -d' ' -f1
        """,
        "Good",
    ),
    "openssl": Job(
        "openssl curl",
        "openssl req -x509 -newkey ed25519 -nodes -subj /CN=localhost -keyout key -out cert 2> /dev/null",
        _UNTIL
        + """
        python3 -c 'import ssl; print(ssl.create_default_context().cert_store_stats()["x509_ca"] > 50)'
        openssl s_server -accept 127.0.0.1:0 -naccept 1 -key key -cert cert -www > log &
        wait_for grep ACCEPT log; port=$(sed -n 's/^ACCEPT.*://p' log)
        curl -sS --cacert cert -o page -w '%{http_code}' https://localhost:$port
        """,
        "200",
    ),
    "procps": Job(
        "ps pgrep",
        "",
        _UNTIL
        + """
        nice -n 19 sleep 600 & wait_for pgrep -xP $$ sleep; ps -o ni=,comm= $!; top -bn1 -p $! | grep -c sleep
        free > /dev/null; uptime > /dev/null; vmstat > /dev/null; df . > /dev/null; kill $!; wait $! || echo $?
        """,
        "143",
    ),
    "shell": Job(
        "script flock",
        "echo one > log; mkfifo pipe",
        """
        umask; diff <(echo a) <(echo a); echo out > /dev/stdout; echo error > /dev/stderr; echo in | cat /dev/stdin
        echo piped > pipe & cat pipe; flock log flock -n log true || echo locked; yes | head -1
        timeout 0.1 sleep 600 || echo $?; script -qec 'test -t 0 && echo terminal > /dev/tty' /dev/null
        getent hosts localhost > /dev/null; getent services ssh; TZ=Asia/Tokyo date -d @0; echo é | wc -m
        echo x | awk '{ print toupper($0) }'; (echo > /dev/full) 2> /dev/null || echo full
        """,
        "full",
    ),
}
