"""Where the user's pip and uv get packages.

That is all that environments take from their settings. The rest, such as constraints, overrides, a target folder or
quietness, would change which torch is listed or installed.
"""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

_PYPI = "https://pypi.org/simple"
_PIP_SECTIONS = ("global", "install", ":env:")  # each overrides those before it
_PIP_ACCESS = (
    "cert client-cert proxy trusted-host timeout default-timeout retries keyring-provider cache-dir no-cache-dir"
)
_UV_ACCESS = re.compile(
    r"UV_(CACHE_DIR|NO_CACHE|CONFIG_FILE|NO_CONFIG|NATIVE_TLS|SYSTEM_CERTS|INSECURE_HOST|HTTP_\w+|KEYRING_PROVIDER"
    r"|LINK_MODE|OFFLINE|INDEX_\w+_(USERNAME|PASSWORD))"
)


@dataclass(frozen=True)
class Sources:
    indexes: tuple[str, ...]  # the preferred one first; one of uv's may be NAME=URL
    links: tuple[str, ...]
    access: dict[str, str]  # variables for certificates, proxies, credentials and caches

    @staticmethod
    def of_the_user(pip_config: str, environ: Mapping[str, str], index_url: str | None) -> Sources:
        """`pip_config` is what `pip config list` prints."""
        entries = re.findall(r"(?m)^([\w:]+)\.([\w-]+)=(['\"].*['\"])$", pip_config)
        pip = {key: ast.literal_eval(text) for wanted in _PIP_SECTIONS for at, key, text in entries if at == wanted}
        main = environ.get("UV_DEFAULT_INDEX") or environ.get("UV_INDEX_URL") or pip.get("index-url") or _PYPI
        extra = (
            f"{environ.get('UV_INDEX', '')} {environ.get('UV_EXTRA_INDEX_URL', '')} {pip.get('extra-index-url', '')}"
        )
        indexes = [index_url, *extra.split()] if index_url else [*extra.split(), main]
        links = [*filter(None, environ.get("UV_FIND_LINKS", "").split(",")), *pip.get("find-links", "").split()]
        access = {f"PIP_{key.upper().replace('-', '_')}": pip[key] for key in _PIP_ACCESS.split() if key in pip}
        access |= {name: value for name, value in environ.items() if _UV_ACCESS.fullmatch(name)}
        if not index_url and pip.get("no-index", "").lower() in ("1", "true", "yes", "on"):
            indexes = []
        return Sources(tuple(dict.fromkeys(indexes)), tuple(dict.fromkeys(links)), access)

    @property
    def urls(self) -> list[str]:
        return [re.sub(r"^[\w.-]+=", "", index) for index in self.indexes]

    def variables(self) -> dict[str, str]:
        """Return the variables under which pip, which lists releases, and uv see the same ones."""
        settings = {
            "PIP_CONFIG_FILE": os.devnull,  # which turns off every config file
            "PIP_NO_INDEX": "" if self.indexes else "1",
            "PIP_INDEX_URL": " ".join(self.urls[:1]),
            "PIP_EXTRA_INDEX_URL": " ".join(self.urls[1:]),
            "PIP_FIND_LINKS": " ".join(self.links),
            "UV_INDEX": " ".join(self.indexes[:-1]),
            "UV_DEFAULT_INDEX": " ".join(self.indexes[-1:]),  # uv looks there last
            "UV_FIND_LINKS": ",".join(self.links),
            "UV_INDEX_STRATEGY": "unsafe-best-match",  # as pip does: the best version from any index
        }
        return self.access | {name: value for name, value in settings.items() if value}


def without_installer_settings(environ: Mapping[str, str]) -> dict[str, str]:
    """PYTHONPATH goes too, since pip would count a torch there as installed."""
    return {name: value for name, value in environ.items() if not name.startswith(("PIP_", "UV_", "PYTHONPATH"))}
