"""`rotagate run` as a process: its arguments, streams, signals and variables."""

import asyncio
import json
import os
import signal
import sys
from asyncio.subprocess import PIPE
from pathlib import Path

import certifi
import pytest
import trustme

from gateway.demo.fleet import Mode
from tests.kit import ROTAGATE, require

NO_REQUEST = (
    "rotagate: no request came through the gateway. A client that ignores the proxy variables goes direct\n"
)
SHOW_VARIABLES = "import json, os; print(json.dumps(dict(os.environ)))"
# It handles one signal at a time, and says which. SIGUSR2 has it fetch a page and end.
NAMES_SIGNALS = """
import os, signal, sys, urllib.request
numbers = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
if sys.argv[2:]:
    os.setpgid(0, 0)
print("ready", flush=True)
while (got := signal.sigtimedwait(numbers, 30).si_signo) != signal.SIGUSR2:
    print(signal.Signals(got).name, flush=True)
print(urllib.request.urlopen(sys.argv[1]).status)
sys.exit(7)
"""


@pytest.fixture
async def proxies(world):
    path = world.folder / "proxies.txt"
    path.write_text((await world.upstream()).url)
    return path


async def started(world, *args):
    """A `run` in a process group of its own, once its command has printed a line."""
    process = await asyncio.create_subprocess_exec(
        *ROTAGATE, "run", *args, stdin=PIPE, stdout=PIPE, env=world.env(), start_new_session=True
    )
    world.callback(lambda: process.returncode is None and os.killpg(process.pid, signal.SIGKILL))
    assert await process.stdout.readline() == b"ready\n"
    return process


async def test_the_command_has_its_arguments_streams_and_exit_code(world, proxies):
    script = 'cat; echo "$@"; echo oops >&2; exit 42'
    command = "sh", "-c", script, "sh", "--help", "--", "--config"
    assert await world.cli("run", proxies, "--", *command, input=b"typed\n") == (
        42,
        "typed\n--help -- --config\n",
        f"oops\n{NO_REQUEST}",
    )


async def test_the_command_inherits_what_we_were_given_and_no_more(world, proxies):
    """These are a further descriptor, the descriptor limit, and an ignored signal as under `nohup`."""
    look = "sh -c 'ulimit -Sn; ls /proc/$$/fd; kill -HUP $$; grep SigBlk /proc/self/status'"
    script = f'ulimit -Sn 200; trap "" HUP; exec 7</dev/null; {look}; echo; "$@" {look}'
    code, output, _ = await world.run("sh", "-c", script, "sh", *ROTAGATE, "run", proxies, "--")
    alone, wrapped = map(str.split, output.split("\n\n"))
    assert (code, wrapped) == (0, alone)
    assert {"200", "7", "SigBlk:"} < set(wrapped)


@pytest.mark.parametrize(("name", "code"), [("INT", -2), ("TERM", -15), ("KILL", 128 + 9)])
async def test_death_by_a_signal_passes_through(world, proxies, name, code):
    script = f"import os, signal; signal.signal(2, signal.SIG_DFL); os.kill(os.getpid(), signal.SIG{name})"
    assert await world.cli("run", proxies, "--", sys.executable, "-c", script) == (code, "", NO_REQUEST)


@pytest.mark.parametrize("leaves_the_group", [[], ["yes"]])
async def test_each_signal_arrives_once_and_the_gateway_serves_on(world, proxies, leaves_the_group):
    site = await world.site()
    command = sys.executable, "-c", NAMES_SIGNALS, site.url(), *leaves_the_group
    process = await started(world, proxies, "--", *command)
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        for send in os.kill, os.killpg:
            # While we are stopped the command takes the group's signal, so a second could not merge with it.
            stopped = send is os.killpg and not leaves_the_group
            if stopped:
                process.send_signal(signal.SIGSTOP)
            send(process.pid, number)
            assert await process.stdout.readline() == f"{number.name}\n".encode()
            if stopped:
                process.send_signal(signal.SIGCONT)
    process.send_signal(signal.SIGUSR2)
    assert (await process.stdout.read(), await process.wait()) == (b"200\n", 7)


@pytest.mark.parametrize(
    ("args", "code", "said"),
    [
        ("proxies.txt touch ran", 1, "put the command after `--`"),
        ("proxies.txt python -m scraper", 1, "put the command after `--`"),
        ("proxies.txt --", 1, "put the command after `--`"),
        ("-- touch ran", 1, "name a list, or give --config"),
        ("gone.txt -- touch ran", 1, "gone.txt: cannot be read"),
        ("empty.txt -- touch ran", 1, "empty.txt: "),
        ("--config empty.yaml -- touch ran", 1, "there are no upstreams"),
        ("- -- touch ran", 1, "standard input belongs to the command"),
        ("proxies.txt --scheme sock5 -- touch ran", 1, "--scheme: expected one of"),
        ("proxies.txt --session a:b -- touch ran", 1, "--session: use only"),
        ("proxies.txt --session a-country-de -- touch ran", 1, "separated by commas"),
        ("proxies.txt -- no-such-program", 127, "no-such-program: command not found"),
        ("proxies.txt -- ./empty.txt", 126, "./empty.txt: cannot be run: Permission denied"),
    ],
)
async def test_a_bad_start_is_one_clear_line(world, proxies, args, code, said):
    (world.folder / "empty.txt").touch()
    (world.folder / "empty.yaml").write_text("upstreams: []")
    got, output, errors = await world.cli("run", *args.split())
    assert (got, output, errors.count("\n")) == (code, "", 1)
    assert said in errors
    assert not (world.folder / "ran").exists()


async def test_help_shows_where_the_command_goes(world):
    assert "-- COMMAND..." in (await world.cli("run", "--help"))[1]


async def test_scheme_is_for_the_lines_that_name_none(world):
    upstream, site = await world.upstream(scheme="socks5"), await world.site()
    (world.folder / "socks.txt").write_text(f"127.0.0.1:{upstream.port}")
    command = require("curl"), "-sS", site.url()
    _, page, _ = await world.cli("run", "socks.txt", "--scheme", "socks5h", "--", *command)
    assert json.loads(page) == {"ip": upstream.exit}


async def test_inherited_proxies_are_replaced_and_inherited_exemptions_are_printed(world, proxies):
    inherited = {"ALL_PROXY": "socks5://127.0.0.1:1", "no_proxy": "localhost, a.test", "NO_PROXY": "*,b.test"}
    _, output, errors = await world.cli(
        "run", proxies, "--", sys.executable, "-c", SHOW_VARIABLES, env=inherited
    )
    variables = json.loads(output)
    names = [f"{scheme}_proxy" for scheme in ("http", "https", "ws", "wss", "ftp", "all")]
    [proxy] = {variables[spelling] for name in names for spelling in (name, name.upper())}
    assert proxy.startswith("http://127.0.0.1:")
    assert variables["no_proxy"] == variables["NO_PROXY"]
    exempt = variables["no_proxy"].split(",")
    assert {"a.test", "b.test", "127.0.0.0/8", "169.254.0.0/16", "169.254.169.254"} < set(exempt)
    assert "*" not in exempt
    assert errors.splitlines()[:2] == [
        "rotagate: no_proxy has '*', which is left out, since everything would go direct",
        "rotagate: these are in no_proxy, so they go direct: a.test, b.test",
    ]


async def test_the_bundle_has_the_old_roots_and_a_new_one_and_goes_at_the_end(world, proxies):
    in_file, in_folder = trustme.CA(), trustme.CA()
    (world.folder / "node.pem").write_bytes(in_file.cert_pem.bytes() + in_file.private_key_pem.bytes())
    (world.folder / "roots").mkdir()
    in_folder.cert_pem.write_to_path(world.folder / "roots" / "a.0")
    inherited = {"NODE_EXTRA_CA_CERTS": "node.pem", "REQUESTS_CA_BUNDLE": "roots", "PIP_CERT": "gone.pem"}

    async def roots():
        command = "sh", "-c", 'echo "$SSL_CERT_FILE"; cat "$SSL_CERT_FILE"'
        path, _, bundle = (await world.cli("run", proxies, "--", *command, env=inherited))[1].partition("\n")
        assert not Path(path).parent.exists()
        assert "PRIVATE" not in bundle
        return certificates(bundle)

    def certificates(text):
        return {part.partition("-----END")[0] for part in text.split("-----BEGIN CERTIFICATE-----")[1:]}

    first, second = await roots(), await roots()
    assert len(first - second) == 1
    for trusted in world.ca_file, world.folder / "node.pem", world.folder / "roots" / "a.0", certifi.where():
        assert certificates(Path(trusted).read_text()) < first
    assert not [path for path in (world.folder / "rotagate").iterdir() if b"PRIVATE" in path.read_bytes()]


async def test_a_configurations_ports_are_not_used_and_its_password_is(world):
    upstream, site, secret = await world.upstream(), await world.site(), "p@ss:w/rd%41"
    taken = f"127.0.0.1:{site.port}"
    config = world.write_config([upstream], password=secret, listen=taken, admin_listen=taken)
    script = (
        f"curl -sS {site.url()}; curl -so /dev/null -w ' %{{http_code}}' -x ${{http_proxy#*@}} {site.url()}"
    )
    _, output, errors = await world.cli("run", "--config", config, "--", "sh", "-c", script)
    assert output == f'{{"ip": "{upstream.exit}"}} 407'
    assert errors == "rotagate: 1 page, 0 blocks, 0 failed\n"


async def test_the_command_can_ask_its_own_gateway(world, proxies):
    _, output, _ = await world.cli("run", proxies, "--", *ROTAGATE, "status", "--json")
    assert json.loads(output)["summary"]["upstreams"]["eligible"] == 1


async def test_a_flood_of_failures_takes_a_few_lines(world):
    config = world.write_config(await world.upstreams(5, Mode.DOWN))
    _, _, errors = await world.cli(
        "run", "-c", config, "--", require("curl"), "-s", "http://site.test/[1-80]"
    )
    *problems, summary = errors.splitlines()
    assert "connect_refused" in errors
    assert len(problems) <= 5
    assert summary == "rotagate: 0 pages, 0 blocks, 80 failed"


async def test_a_log_section_brings_the_ordinary_log(world):
    site, config = await world.site(), world.write_config([await world.upstream()], log={"access": True})
    _, _, errors = await world.cli("run", "-c", config, "--", require("curl"), "-s", site.url("/[1-5]"))
    assert errors.count(" 200: served via ") == 5
