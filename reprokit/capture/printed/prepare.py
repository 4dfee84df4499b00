"""Prepare a parsed graph in a worker: make all the decisions that need torch."""

from __future__ import annotations

from dataclasses import replace

from reprokit import compat
from reprokit.capture.global_state import GlobalState
from reprokit.capture.patches import Patches
from reprokit.capture.printed import config
from reprokit.capture.printed.layers import Layers
from reprokit.capture.printed.operators import vet
from reprokit.capture.printed.retrace import traceable, with_current_names
from reprokit.capture.printed.saved import SavedValues
from reprokit.capture.site import CompileSite, import_modules
from reprokit.capture.source.project import Project
from reprokit.model.case import Case, Statement
from reprokit.model.errors import CannotTest
from reprokit.read import strings
from reprokit.read.listing import Listing, PrepareListing
from reprokit.worker import channel

_INDUCTOR = "torch._inductor.config."
_MODES = (None, "default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@PrepareListing.handler
def prepare(job: PrepareListing) -> tuple[Listing, Case]:
    setup, listing = job.setup, job.listing
    channel.retire()
    options, stated, project, global_state = setup.options, listing.stated, Project(), GlobalState()
    patches = Patches(project)
    import_modules(options.imports, setup.cwd)
    listing.graph = strings.with_plain_messages(with_current_names(listing))
    vet(listing)
    strings.refuse_callable_inputs(listing)
    Layers(listing).inline()
    if not options.trust:
        strings.refuse_unsafe_strings(listing)
    listing.graph, helpers = traceable(listing, options.trust)
    SavedValues(listing, setup.store, options.trust).load()

    backend = stated.backend or "inductor"
    if not options.backend and compat.dynamo.find_backend(backend) is None:
        raise CannotTest(
            f"{listing.file} names the backend {backend}, which is not registered here. "
            "Choose another with --backend, or register it with --import MODULE."
        )
    how = {"dynamic": stated.dynamic, "exports": stated.exports}
    site = CompileSite(setup, project, global_state, patches, backend, how)
    patches.look()
    if backend == "inductor" and not site.overridden:
        chosen = config.usable({f"{_INDUCTOR}{key}": value for key, value in stated.options.items()}, listing.notes)
        site.options = {key.removeprefix(_INDUCTOR): value for key, value in chosen.items()}
        site.mode = stated.mode if stated.mode in _MODES and not chosen else None
    case = site.case(listing.graph, [], site.definitions(), site.dynamic)
    settings = [config.as_statement(*entry) for entry in config.usable(stated.config, listing.notes).items()]
    case = replace(case, setup=(*case.setup, *helpers, *(Statement(text, "config") for text in settings)))
    return listing, case.with_settings(
        grad_mode=stated.grad_mode, autocast=stated.autocast, outside_fake_mode=stated.outside_fake_mode
    )
