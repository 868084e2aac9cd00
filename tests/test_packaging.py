import re
import sys
import tomllib
from pathlib import PurePosixPath
from zipfile import ZipFile

from tests.pages import list_code_blocks
from tests.shell import ROOT, Shell

CLIENT_LIBRARIES = {"boto3", "confluent-kafka", "google-cloud-pubsub", "pika", "redis"}


def test_the_all_extra_includes_every_other_extra():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    (all_requirement,) = extras.pop("all")

    assert set(re.findall(r"\w+", all_requirement.removeprefix(project["name"]))) == set(extras)


def test_a_wheel_built_from_the_sdist_works_without_extras_outside_the_checkout(tmp_path):
    (tmp_path / "example.py").write_text(list_code_blocks("README.md", "python")[0].code)

    with Shell(tmp_path, ROOT=str(ROOT), PYTHON=sys.executable) as shell:
        shell.run('uv build --python "$PYTHON" --out-dir dist "$ROOT"')
        check_wheel_contents(*tmp_path.glob("dist/*.whl"))

        shell.run('uv venv --python "$PYTHON" env; uv pip install --python env dist/*.whl')
        installed = shell.run("uv pip list --python env --format freeze")
        assert CLIENT_LIBRARIES.isdisjoint(line.partition("==")[0] for line in installed.split())

        assert "OrderPlaced(order_id='A1', cents=995)" in shell.run("env/bin/python example.py")
        shell.environment["MQKIT_URL"] = "sqlite:///queue.db"
        shell.run("env/bin/mqkit send jobs '[1234]' --create")
        assert "1234" in shell.run("env/bin/mqkit receive jobs --timeout 60s")

        error_output = shell.run("! env/bin/mqkit plan jobs 2>&1", MQKIT_URL="redis://127.0.0.1:1")
        assert "[redis]" in error_output


def check_wheel_contents(wheel):
    with ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if ".dist-info/" not in name}
    adapters = ROOT / "adapters"
    typed_packages = {"mqkit", *(path.name for path in adapters.glob("mqkit_*"))}
    lua_scripts = {path.relative_to(adapters).as_posix() for path in adapters.rglob("*.lua")}

    assert {PurePosixPath(name).parts[0] for name in files} == typed_packages | {"mqkit_contract"}
    assert {f"{package}/py.typed" for package in typed_packages} <= files
    assert lua_scripts and lua_scripts <= files
