"""Each way of installing Rotagate runs the main job from outside the checkout. These need a package index."""

import asyncio
import json
import os
import re
import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import yaml

from gateway.config.settings import load_settings
from tests import kit

ROOT = Path(__file__).parent.parent
# Only the wheel's test installs the dependencies. The others borrow ours, which is much quicker.
INSTALL_ALONE = "-m pip install --no-deps --ignore-installed"

pytestmark = pytest.mark.timeout(300)


async def succeed(world, *command, env=None):
    code, output, errors = await world.run(*command, env=env)
    assert code == 0, output + errors
    return output


def environment(folder, *, borrowing):
    """A new virtual environment's folder of programs."""
    venv.create(folder, symlinks=True)
    if borrowing:
        [packages] = folder.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


async def serve(world, command, env=None):
    """Start this very command, and wait until it is listening."""
    log = world.folder / "serve.log"
    with log.open("wb") as output:
        process = await asyncio.create_subprocess_exec(
            *command, stdout=output, stderr=output, env=world.env(env), cwd=world.folder
        )
    world.push_async_callback(kit.Process(world, None, (0, 0, 0), process, log).stop)
    await kit.until(lambda: "NO_PROXY" in log.read_text() or process.returncode is not None, 60)
    ports = re.findall(r"  http://127.0.0.1:(\d+)\n", log.read_text())
    assert len(ports) == 3, log.read_text()
    return kit.Process(world, None, list(map(int, ports)), process, log)


async def check_main_job(world, programs):
    where = await succeed(world, programs / "python", "-c", "import gateway; print(gateway.__file__)")
    assert where.startswith(str(programs.parent))
    site, dead, good = await world.site(), await world.upstream(kit.Mode.DOWN), await world.upstream()
    (world.folder / "proxies.txt").write_text(f"{dead.url}\n{good.url}\n")
    gateway = await serve(world, [programs / "rotagate", "serve", "proxies.txt", "--listen", "127.0.0.1:0"])
    assert {await gateway.exit_for(site.url(tls=tls)) for tls in (False, True)} == {good.exit}
    async with world.client.get(gateway.admin) as dashboard:
        assert "<html" in await dashboard.text()


async def test_the_wheel(world, tmp_path):
    await succeed(world, sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT)
    [wheel] = tmp_path.glob("rotagate-*.whl")
    static = {p.relative_to(ROOT).as_posix() for p in ROOT.glob("gateway/admin/static/**/*") if p.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        assert static and static <= set(archive.namelist())
    programs = environment(tmp_path / "venv", borrowing=False)
    pip = sys.executable, "-m", "pip", "--python", programs / "python"
    await succeed(world, *pip, "install", "--no-compile", wheel)
    await check_main_job(world, programs)

    without_extra = {"ROTAGATE_STATE": f"postgresql://127.0.0.1:{kit.free_port()}/rotagate"}
    code, _, errors = await world.run(programs / "rotagate", "serve", "proxies.txt", env=without_extra)
    assert code == 1 and "its `postgres` extra" in errors


async def test_installing_from_git(world, tmp_path):
    kit.require("git")
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    programs = environment(tmp_path / "venv", borrowing=True)
    await succeed(world, programs / "python", *INSTALL_ALONE.split(), f"git+{ROOT.as_uri()}")
    await check_main_job(world, programs)


# The image is not built. Its steps are run here, with its folders moved under a temporary one.


def steps(instruction, root=""):
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", "")
    text = re.sub(r"(?<=[ \"=])(?=/(src|config|data)\b)", str(root), text)
    return re.findall(rf"^{instruction} (.*)", text, re.MULTILINE)


def test_the_image_runs_as_the_user_that_owns_its_volume():
    [user], [volume] = steps("USER"), steps("VOLUME")
    assert int(user) > 0 and volume == "/data"
    assert re.search(rf"useradd --uid {user} .* (\w+) && chown \1: /data$", steps("RUN")[-1])


def test_the_build_context_holds_what_is_copied_and_no_more():
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    copied = {source for step in steps("COPY") for source in step.split()[:-1]}
    assert "*" in rules and {rule[1:] for rule in rules if rule.startswith("!")} == copied


async def test_the_steps_of_the_image(world, tmp_path):
    root, programs = tmp_path / "image", environment(tmp_path / "venv", borrowing=True)
    env = {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}
    for *sources, target in map(str.split, steps("COPY", root)):
        Path(target).mkdir(parents=True, exist_ok=True)
        for source in (ROOT / name for name in sources):
            if source.is_dir():
                shutil.copytree(source, target, dirs_exist_ok=True)
            else:
                shutil.copy(source, target)
    assert "[postgres]" in steps("RUN")[0]
    for step in steps("RUN", root):
        if "useradd" not in step:
            await succeed(world, "sh", "-c", step.replace("pip install", f"python {INSTALL_ALONE}"), env=env)
    env |= dict(step.split("=") for step in steps("ENV", root))
    parts = [*steps("ENTRYPOINT", root), *steps("CMD", root)]
    program, *args = (word.replace(":8899", ":0") for part in parts for word in json.loads(part))
    command = [programs / program, *args]

    code, _, errors = await world.run(*command, env=env)
    assert code == 1 and "0.0.0.0" in errors and "ROTAGATE_PASSWORD" in errors

    gateway = await serve(world, command, env | {"ROTAGATE_PASSWORD": "secret"})
    site, upstream = await world.site(), await world.upstream()
    await gateway.api("/upstreams/bulk", "POST", data=upstream.url)
    assert await gateway.exit_for(site.url(), user="user", password="secret") == upstream.exit
    assert (root / "data/state.db").exists()

    check = json.loads(steps("HEALTHCHECK")[0].partition("CMD")[2].replace("8901", str(gateway.ports[2])))
    trap = await world.upstream()
    env |= dict.fromkeys(("http_proxy", "HTTP_PROXY", "ALL_PROXY"), trap.url)
    await succeed(world, *check, env=env)
    assert await gateway.stop() == 0
    assert (await world.run(*check, env=env))[0] == 1
    assert trap.connections == 0


def test_each_compose_gateway_gets_a_configuration_that_loads():
    services = yaml.safe_load((ROOT / "config/compose.yaml").read_text())["services"]
    gateways = [service for service in services.values() if "build" in service]
    assert len(gateways) > 1
    for service in gateways:
        source, target, _ = service["volumes"][0].split(":")
        assert target == json.loads(steps("CMD")[0])[-1]
        env = {name: re.sub(r"\$\{.*?\}", "x", value) for name, value in service["environment"].items()}
        settings = load_settings(ROOT / "config" / source, env=env)
        assert settings.state == "postgresql://rotagate:x@database/rotagate"
        assert [address.port for address in settings.listeners.values()] == [8899, 8900, 8901]
