"""Programs trust the proxy's authority with no set-up, through the proxy and over plain TCP."""

import io
import json
import ssl
import zipfile

import pytest
import uv
from hosts import run
from needs import lacking
from network.secure import heard, secure_site, with_secret
from project.test_pythons import NEWEST
from vm import cached

NO_PROXY = "unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY"
JAVA = """public class Get { public static void main(String[] urls) throws Exception {
    var request = java.net.http.HttpRequest.newBuilder(java.net.URI.create(urls[0]))
        .header("Authorization", "Bearer " + System.getenv("KEY")).build();
    java.net.http.HttpClient.newHttpClient().send(request, java.net.http.HttpResponse.BodyHandlers.ofString());
} }"""
PYTHON = """import os, ssl, sys, urllib.request as http
context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT  # The default from Python 3.13.
http.urlopen(http.Request(sys.argv[1], headers={"Authorization": os.environ["KEY"]}), context=context).read()"""
APT = "-o Dir::Etc::SourceList=$PWD/list -o Dir::Etc::SourceParts=none -o Dir::State=$PWD -o Dir::Cache=$PWD"
CLIENTS = {
    "curl": 'curl -fsS -H "Authorization: $KEY" https://$SITE',
    "git": 'git -c "http.extraHeader=Authorization: $KEY" ls-remote https://$SITE/git',
    "python3": "python3 get.py https://$SITE",
    "pip": "pip download -q --no-cache-dir --disable-pip-version-check -d $(mktemp -d) -i https://me:$KEY@$SITE/ tiny",
    "uv": "uv pip install -q --no-cache --target $(mktemp -d) --default-index https://me:$KEY@$SITE/ tiny",
    "node": "node -e 'fetch(process.argv[1], {headers: {authorization: process.env.KEY}})' https://$SITE",
    "npm": "npm view --no-update-notifier --prefer-online --registry https://$SITE/ --//$SITE/:_authToken=$KEY pkg",
    "java": "java -XX:TieredStopAtLevel=1 ${https_proxy:+-Dhttps.proxyHost=127.0.0.1 -Dhttps.proxyPort=61080} "
    "Get.java https://$SITE",
    "apt-get": 'mkdir -p lists/partial; echo "deb [trusted=yes] https://me:$KEY@$SITE/apt ./" > list; '
    f"/usr/bin/apt-get {APT} -o APT::Sandbox::User=root --error-on=any update",
}


def wheel():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        archive.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("tiny-1.dist-info/RECORD", "")
    return file.getvalue()


@pytest.fixture(scope="module")
def site(trusting):
    package = {"name": "pkg", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {"version": "1.0.0", "dist": {}}}}
    pages = {
        "/tiny/": b'<a href="/tiny-1-py3-none-any.whl">tiny-1-py3-none-any.whl</a>',
        "/tiny-1-py3-none-any.whl": wheel(),
        "/pkg": json.dumps(package).encode(),
        "/git/info/refs": b"",
        "/apt/./Packages": b"Package: tiny\nVersion: 1\n",
    }
    with secure_site(trusting, pages) as running:
        yield running


def try_both_ways(computer, site, program, ways=(":", NO_PROXY)):
    if computer.bash(f"command -v {program}").status != "succeeded":
        lacking(f"not installed in /usr: {program}")
    computer.files.write("get.py", PYTHON)
    computer.files.write("Get.java", JAVA)
    for way in ways:
        seen = len(computer.network.log())
        run(computer, f"{way}; SITE={site.host}; {CLIENTS[program]}", timeout_ms=120_000)
        assert ["KEY"] in [one.secrets for one in computer.network.log()[seen:]]


@pytest.mark.parametrize("program", CLIENTS)
def test_a_program_in_a_container(trusting, site, program):
    with with_secret(trusting, site) as (computer, _):
        if program == "uv":
            computer.files.upload(uv.find_uv_bin(), "/root/.local/bin/uv")
        try_both_ways(computer, site, program)


def test_the_newest_python_in_a_container(trusting, site):
    if not (NEWEST / "installed").exists():
        lacking("scripts/test installs the newest Python, with micromamba")
    lent = {"source": NEWEST, "target": "/opt/python", "readOnly": True}
    with with_secret(trusting, site, mounts=[lent], extend_env={"PATH": "/opt/python/bin:$PATH"}) as (computer, _):
        assert run(computer, "python3 -c 'import sys; print(sys.version_info >= (3, 13))'") == "True\n"
        try_both_ways(computer, site, "python3")


def test_programs_in_a_vm(trusting, site):
    cached.install(trusting)
    with with_secret(trusting, site, backends=[cached.BACKEND]) as (computer, value):
        try_both_ways(computer, site, "curl")
        try_both_ways(computer, site, "apt-get", [NO_PROXY])
        try_both_ways(computer, site, "git", [NO_PROXY])
        assert heard(site) == value


def test_the_usual_roots_stay_and_trust_holds_under_sudo_and_with_no_variables(trusting, site):
    with with_secret(trusting, site, user="dev", sudo=True) as (computer, value):
        run(computer, f'sudo git -c "http.extraHeader=Authorization: $KEY" ls-remote {site.url}/git')
        run(computer, f'env -i curl -fsS -H "Authorization: $KEY" {site.url}')
        assert heard(site) == value
        count = "grep -c BEGIN $SSL_CERT_FILE /etc/ssl/certs/ca-certificates.crt -h"
        ours, usual = map(int, run(computer, count).split())
        assert ours == usual + 1


def test_an_image_with_no_roots_gets_the_machines_and_keeps_its_own_settings(trusting, site):
    with with_secret(trusting, site, extend_env={"JAVA_TOOL_OPTIONS": "-Xss1m"}) as (computer, _):
        run(computer, "rm -f /etc/ssl/certs/ca-certificates.crt /etc/ssl/cert.pem")
        computer.sleep()
        bundle = computer.files.read("/run/hutch-trust/bundle.pem").content
        assert trusting.outside.certificate().decode() in bundle  # The only root that this host has.
        assert len(ssl.create_default_context(cadata=bundle).get_ca_certs()) == 2
        assert run(computer, "echo $JAVA_TOOL_OPTIONS").startswith("-Xss1m -Djavax.net.ssl.trustStore=")
