"""Where the control plane's programs come from."""

import asyncio
import os
import platform
import shutil
import sys
from pathlib import Path

from gangline.sandbox.errors import SandboxError

VERSION = "1.34.3"
VARIABLE = "GANGLINE_BINARIES"
PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl")

_PACKAGES = (f"kubernetes-server=={VERSION}", f"kubernetes-client=={VERSION}", "etcd")
_HELM_VERSION = "4.2.0"
_OTHERWISE = f"name a folder that holds {', '.join(PROGRAMS)} with --binaries or {VARIABLE}"


def locate(folder: Path | None = None) -> Path:
    """The folder of programs: the given one, the environment's, or the cache, filled if need be."""
    if os.name != "posix":
        raise SandboxError("the sandbox needs Linux or macOS; on Windows, run it under WSL")
    named = folder or os.environ.get(VARIABLE)
    found = (
        Path(named).expanduser().absolute()
        if named
        else _cached(f"kubernetes-{VERSION}", _PACKAGES)
    )
    missing = [name for name in PROGRAMS if not shutil.which(name, path=found)]
    if missing:
        raise SandboxError(f"{found} has no executable {', '.join(missing)}")
    return found


def helm() -> Path:
    """Helm, for trying the chart: the one beside the other programs, or the cache's."""
    if (named := os.environ.get(VARIABLE)) and shutil.which("helm", path=named):
        return Path(named) / "helm"
    return _cached(f"helm-{_HELM_VERSION}", (f"kubernetes-helm=={_HELM_VERSION}",)) / "helm"


def _cached(name: str, packages: tuple[str, ...]) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gangline"
    prefix = cache.absolute() / f"{name}-{sys.platform}-{platform.machine()}"
    complete = prefix / "complete"
    if not complete.exists():
        import fcntl  # Windows lacks it, and must get as far as the message above.

        try:
            cache.mkdir(parents=True, exist_ok=True)
            with (cache / "lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not complete.exists():
                    shutil.rmtree(prefix, ignore_errors=True)
                    asyncio.run(_fetch(prefix, packages))
                    complete.touch()
        except OSError as error:
            raise SandboxError(f"cannot write to {cache}: {error}") from None
    return prefix / "bin"


async def _fetch(prefix: Path, packages: tuple[str, ...]) -> None:
    wanted = ", ".join(package.replace("==", " ") for package in packages)
    try:
        import rattler
        from rattler.exceptions import SolverError
    except ImportError:
        raise SandboxError(
            f"fetching {wanted} needs the sandbox extra: "
            f"pip install '.[sandbox]' in a clone, or {_OTHERWISE}"
        ) from None
    print(f"Fetching {wanted} into {prefix}, once.", file=sys.stderr)
    try:
        records = await rattler.solve(
            ["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect()
        )
        await rattler.install(records, prefix, show_progress=True)
    except SolverError:
        raise SandboxError(
            f"conda-forge has no build of {wanted} for "
            f"{platform.system()} {platform.machine()}; {_OTHERWISE}"
        ) from None
    except Exception as error:  # rattler's errors share no narrower base.
        raise SandboxError(f"cannot fetch {wanted}: {error}\nRetry, or {_OTHERWISE}") from None
