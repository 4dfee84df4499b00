"""The worker's part of reading a graph: all that needs torch to decide."""

from __future__ import annotations

from dataclasses import replace

from reprokit import compat
from reprokit.case import Case, Statement
from reprokit.errors import CannotTest
from reprokit.execution import channel
from reprokit.load.ambient import Ambient
from reprokit.load.events import ScriptJob
from reprokit.load.project import Project
from reprokit.load.site import Site, import_modules
from reprokit.read import config, strings
from reprokit.read.layers import Layers
from reprokit.read.listing import Listing
from reprokit.read.operators import vet
from reprokit.read.retrace import traceable, with_current_names
from reprokit.read.saved import SavedValues

_INDUCTOR = "torch._inductor.config."
_MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


def prepare(job: tuple[ScriptJob, Listing]) -> tuple[Listing, Case]:
    """The listing with its layers and saved values, and its case without inputs."""
    script, listing = job
    channel.retire()
    options, stated, project, ambient = script.options, listing.stated, Project(), Ambient()
    import_modules(options.imports, script.target.cwd)
    listing.graph = strings.with_plain_messages(with_current_names(listing))
    vet(listing)
    strings.refuse_callable_inputs(listing)
    Layers(listing).inline()
    if not options.trust:
        strings.refuse_unsafe_strings(listing)
    listing.graph, helpers = traceable(listing, options.trust)
    SavedValues(listing, script.store, options.trust).load()

    backend = stated.backend or "inductor"
    if not options.backend and compat.find_backend(backend) is None:
        raise CannotTest(
            f"{listing.file} names the backend {backend}, which is not registered here. "
            "Choose another with --backend, or register it with --import MODULE."
        )
    site = Site(script, project, ambient, backend, {"dynamic": stated.dynamic, "exports": stated.exports})
    if backend == "inductor" and not site.overridden:
        patches = config.usable({f"{_INDUCTOR}{key}": value for key, value in stated.options.items()}, listing.notes)
        site.options = {key.removeprefix(_INDUCTOR): value for key, value in patches.items()}
        site.mode = stated.mode if stated.mode in _MODES and not patches else None
    case = site.case(listing.graph, [], site.definitions(), site.dynamic)
    settings = [config.as_statement(*entry) for entry in config.usable(stated.config, listing.notes).items()]
    case = replace(case, setup=(*case.setup, *helpers, *(Statement(text, "config") for text in settings)))
    return listing, case.with_settings(
        grad_mode=stated.grad_mode, autocast=stated.autocast, outside_fake_mode=stated.outside_fake_mode
    )
